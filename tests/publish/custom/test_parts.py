"""A user's own encoder and ranker, inside the file."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

import silvergrace
from silvergrace import InputError, artifact
from silvergrace.cli import main
from silvergrace.config import Config
from silvergrace.publish import build
from silvergrace.publish.custom.parts import load_custom
from silvergrace.publish.custom.trials import check_custom
from silvergrace.publish.tables import read_items
from tests.bare import assert_recommends_as_load_does
from tests.custom_modules import Counting, Demanding, Faulty, Moody, NotScriptable, Plain, with_part
from tests.serving.stage import Stage
from tests.worlds import NOON, PARTIAL, WIDTH, World, assert_all_alike, assert_promises, events_for, vector_catalog

VECTORS = np.random.default_rng(0).normal(size=(400, WIDTH)).astype(np.float32)


def with_vectors(world):
    return world.items.append_column("embedding", [VECTORS[: len(world.ids)].tolist()])


def in_moods(world, moods, count, modes=("ann",)):
    """Random requests, most of them without a vector, and the ids that are eligible for each."""
    requests, eligible = world.requests(seed=50, count=count, modes=modes)
    for turn, request in enumerate(requests):
        request["user"]["mood"] = moods[turn % len(moods)]
        if turn % 3:
            request.pop("vector", None)
    return requests, eligible


@pytest.fixture(scope="module")
def moody_file(world, publish):
    return publish(with_vectors(world), PARTIAL, encoder=Moody(ranks=False), ranker=Moody(ranks=True))


def test_the_scores_are_those_of_the_users_modules(world, moody_file, device):
    vector_of = dict(zip(world.ids, VECTORS))
    request = {"history": [world.ids[3], "unknown", world.ids[8]], "k": 4, "time": NOON, "mode": "ann"}
    taste, given = VECTORS[3] + VECTORS[8] + 1, VECTORS[5]
    variants = [{"rank": False}, {}, {"rank": False, "vector": given}, {"vector": given}]
    responses = silvergrace.load(moody_file, device).retrieve([request | variant for variant in variants])
    for response, probe in zip(responses, [taste, -2 * taste, given, -given - taste]):
        assert len(response.ids) == 4
        np.testing.assert_allclose(response.scores, [vector_of[id] @ probe for id in response.ids], atol=0.05)


def test_no_output_costs_a_result_or_lets_an_ineligible_one_in(world, moody_file, load, interpreted):
    requests, eligible = in_moods(world, [1, 2, 3, 0], 4 if interpreted else 40)
    if interpreted:
        requests = [request | {"k": 5} for request in requests]
    for case in zip(requests, load(moody_file).retrieve(requests), eligible):
        assert_promises(*case)


@pytest.mark.slow
def test_a_bare_host_runs_them(world, moody_file, device):
    assert_recommends_as_load_does(moody_file, device, in_moods(world, [0], 8)[0])


@pytest.mark.parametrize(("mood", "message"), [("sad", "failed on this request"), (9, "gave 2 tokens")])
def test_a_request_that_the_tokenizer_fails_on_is_a_bad_request(moody_file, mood, message):
    with pytest.raises(InputError, match=rf"requests\[1\], the encoder's tokenizer {message}"):
        silvergrace.load(moody_file, "cpu").retrieve([{}, {"user": {"mood": mood}}])


def test_a_hosts_worker_runs_the_tokenizer_as_its_front_ends_cannot(moody_file):
    stage = Stage(silvergrace.load(moody_file, "cpu"))
    assert stage.run(lambda: stage.assert_as_retrieve({"mode": "ann", "time": NOON}))
    assert stage.received == [(False, True)]


def test_every_tensor_of_theirs_moves_with_the_pipeline(moody_file):
    module = artifact.read(moody_file)[1]
    assert module.pipeline.to("meta").own_encoder.scripted.moods.is_meta


def test_from_keeps_one_part_and_replaces_the_other_from_a_file(moody_file, tmp_path, device):
    world, out = World(seed=3, count=60), tmp_path / "model.pt"
    pq.write_table(with_vectors(world), tmp_path / "items.parquet")
    torch.jit.script(Plain(ranks=True)).save(tmp_path / "ranker.pt")
    options = {"--items": tmp_path / "items.parquet", "--from": moody_file, "--ranker": tmp_path / "ranker.pt"}
    with pytest.raises(SystemExit, match="0"):
        main(["publish", *(str(word) for option in options.items() for word in option), "--out", str(out)])
    model = silvergrace.load(out, device)
    assert model.manifest["own_parts"] == {
        "encoder": {"class": "Moody", "tokens": 1, "static": False},
        "ranker": {"class": "Plain", "tokens": 1, "static": True},
    }
    unranked, ranked = model.retrieve([{"mode": "ann", "rank": rank, "time": NOON} for rank in (False, True)])
    for response, scores in ((unranked, VECTORS.sum(1)), (ranked, VECTORS[:, 0])):
        assert response.ids
        np.testing.assert_allclose(response.scores, [scores[world.ids.index(id)] for id in response.ids], atol=0.02)


def test_a_ranker_orders_every_mode_of_a_trained_model(world, world_file, publish, device):
    path = publish(world.items, None, from_model=world_file, ranker=Plain(ranks=True))
    module = artifact.read(path)[1]
    requests, eligible = in_moods(world, [2, 5], 24, ["hybrid", "ann", "generative"])
    responses = silvergrace.load(path, device).retrieve(requests)
    before = silvergrace.load(world_file, device).retrieve(requests)
    for request, response, earlier, allowed in zip(requests, responses, before, eligible):
        assert_promises(request, response, allowed)
        if request["rank"]:
            vectors = module.pipeline.cache(torch.tensor(module.codec.ids.find(response.ids), dtype=torch.int64))
            np.testing.assert_allclose(response.scores, vectors[:, request["user"]["mood"]], atol=1e-3)
        else:
            assert_all_alike([response], [earlier])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Plain, Moody])
def test_only_static_parts_are_captured_and_all_answer_as_on_a_cpu(kind, world, publish):
    path = publish(with_vectors(world), None, "cuda", encoder=kind(ranks=False), ranker=kind(ranks=True))
    model, requests = silvergrace.load(path, "cuda"), in_moods(world, [0, 3] if kind is Plain else [0], 21)[0]
    for _ in range(3):
        assert_all_alike(model.retrieve(requests), silvergrace.load(path, "cpu").retrieve(requests))
    assert bool(model._engine.snapshot.executor._replays) == (kind is Plain)


def test_the_models_version_follows_a_parts_code_and_settings():
    modules = [Moody(False), Moody(False), Moody(False, scale=2.0), Plain(False)]
    first, same, *others = (load_custom(module, None, {}, False)["encoder"].part.digest for module in modules)
    assert first == same
    assert len({first, *others}) == 3
    assert modules[0].training, "the user's own module is left as it was"


@pytest.mark.parametrize(
    ("role", "module", "message"),
    [
        ("encoder", NotScriptable(), r"(?s)NotScriptable is not scriptable.*np\.asarray"),
        ("encoder", nn.Linear(2, 2), r"has forward\(Tensor\) -> Tensor. It must have forward\(self, inputs"),
        ("encoder", Faulty("narrow"), r"returns float32 \[3, 15\] when it is given history .* floats \[3, 16\]"),
        ("encoder", Faulty("integers"), "returns int64"),
        ("ranker", Faulty("none"), r"must return floats \[3, 7\]: a score for each candidate"),
        ("encoder", Faulty("competes"), "fails when it is given .*KeyError: candidates"),
        ("encoder", Faulty("divides"), "NaN or infinity for a request with 0 items of history"),
        ("encoder", with_part("bias", nn.Parameter(torch.tensor(float("nan")))), "tensor bias holds NaN"),
        ("encoder", Faulty("pads"), "alone differently"),
        ("encoder", Faulty("mixes"), "alone differently"),
        ("ranker", Faulty("competes"), "alone differently"),
        ("encoder", Faulty("reads"), "says that it is static, but it needs the host"),
        ("encoder", Faulty("copies"), "says that it is static, but it needs the host"),
        ("encoder", with_part("tokenizer", Demanding()), "fails on a request with no history and no user: KeyError"),
        ("encoder", with_part("tokenizer", Counting()), "gave 2 tokens for this request, and 0 for an empty one"),
        ("encoder", with_part("tokenizer", nn.Identity()), r"tokenizer of .* must have forward\(self, history"),
        ("ranker", "absent.pt", "the ranker absent.pt: there is no such file"),
        ("ranker", __file__, "does not load as TorchScript"),
        ("ranker", len, "ranker must be an nn.Module or the path"),
    ],
)
def test_a_faulty_part_is_refused(role, module, message, tmp_path):
    with pytest.raises(InputError, match=message):
        build(vector_catalog(VECTORS[:20]), out=tmp_path / "model.pt", **{role: module})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("module", "warns"), [(Faulty("stays"), True), (Faulty("none"), False), (Moody(False), False)])
def test_a_part_that_would_fail_on_a_gpu_gets_a_warning(module, warns, caplog):
    items = read_items(vector_catalog(VECTORS[:20]))
    check_custom(load_custom(module, None, {}, False), items, Config(), False, torch.device("cpu"))
    assert ("will fail on a GPU" in caplog.text) == warns


def test_an_encoder_needs_vectors_and_does_not_replace_a_trained_one(world, world_file, publish):
    with pytest.raises(InputError, match="an embedding column"):
        publish(world.items, events=events_for(world.items), encoder=Plain(ranks=False))
    with pytest.raises(InputError, match="Leave out --from"):
        publish(with_vectors(world), from_model=world_file, encoder=Plain(ranks=False))
