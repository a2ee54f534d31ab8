"""A user's own decoder, from checkpoint to ids: with a full beam, they are those of `transformers` on every item."""

import json
import random
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pytest
import torch

import silvergrace
from silvergrace import InputError, artifact
from silvergrace.live.dump import Dump
from silvergrace.publish.compare.flow import compare
from silvergrace.publish.pretrained.reference import log_probs
from silvergrace.publish.reindex.folding import Edited
from silvergrace.runtime import graphs, prompt_sizes
from tests.bare import recommend_call, run_bare
from tests.checkpoints import sid_names, tiny_model, tiny_tokenizer
from tests.custom_modules import Plain
from tests.editing import Recorded
from tests.serving.stage import Stage
from tests.worlds import MODES, TINY, WIDTH, World, assert_alike, assert_promises, events_for

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.slow

COUNT = 24
TEXT = {
    "text": "the user has seen these : {history} so what comes next ?",
    "separator": " , ",
    "item": "<i> {sid} </i>",
}
TEXT |= {"max_items": 3}
NEW = [["<a_11>", "<b_0>", "<c_10>"], ["<a_0>", "<b_11>", "<c_1>"]]  # with tokens that no published item has


class Own(NamedTuple):
    """A published decoder, and all that is needed to say what it must answer."""

    path: Any
    folder: Any
    peer: Any
    tokenizer: Any
    prompt: dict
    world: World
    sids: dict  # each item's tokens, as text
    table: pa.Table
    scored: dict  # what the peer gave each prompt and SID, as a real one takes seconds

    def ids_of(self, sid):
        names = sid_names(12)
        return self.tokenizer.convert_tokens_to_ids(sid) if self.tokenizer else [names.index(one) + 50 for one in sid]

    def prompt_ids(self, request, sids):
        history = [sids[id] for id in request.get("history", []) if id in sids][-self.prompt["max_items"] :]
        if self.tokenizer is None:
            return [token for sid in history for token in self.ids_of(sid)] or [self.peer.config.bos_token_id]
        items = self.prompt["separator"].join(self.prompt["item"].format(sid="".join(sid)) for sid in history)
        return self.tokenizer(self.prompt["text"].format(history=items))["input_ids"]

    def expected(self, request, eligible, sids=None):
        sids, ids = sids or self.sids, sorted(eligible)
        if not ids:
            return {"ids": [], "scores": []}
        prompt = request.get("prompt_ids") or self.prompt_ids(request, sids)
        tokens, known = [tuple(self.ids_of(sids[id])) for id in ids], self.scored.setdefault(tuple(prompt), {})
        if new := list(set(tokens) - known.keys()):
            known.update(zip(new, log_probs(self.peer, prompt, new).sum(1).tolist()))
        scores = np.array([known[sid] for sid in tokens])
        best = np.argsort(-scores)[: request["k"]]
        return {"ids": [ids[at] for at in best], "scores": scores[best]}

    def requests(self, count):
        """The first has a long history and much to choose from, and the second its own prompt."""
        requests, eligible = self.world.requests(1, 40, ["generative"])
        pairs = sorted(zip(requests, eligible), key=lambda pair: -len(pair[1]))[:: 40 // count][:count]
        pairs[0][0].update(history=self.world.ids[:5], k=COUNT)
        pairs[1][0]["prompt_ids"] = [*self.prompt_ids(pairs[0][0], self.sids)[:4], 9, 8, 7]
        return [({**request, "rank": False, "vector": None}, allowed) for request, allowed in pairs]


def publish_own(publish, folder, peer, tokenizer, prompt, spell, config=None, **options):
    peer.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    world, draw = World(3, COUNT), random.Random(0)
    sids = {id: [f"<{level}_{draw.randrange(most)}>" for level, most in zip("abc", (3, 3, 9))] for id in world.ids}
    sids[world.ids[1]] = sids[world.ids[0]]
    own = Own(None, folder, peer, tokenizer, prompt, world, sids, None, {})
    table = world.items.append_column("sid", pa.array([spell(own, sid) for sid in sids.values()]))
    for name, column in options.pop("columns", {}).items():
        table = table.append_column(name, column)
    return own._replace(
        table=table, path=publish(table, {"prompt": prompt} | (config or {}), decoder=folder, **options)
    )


@pytest.fixture(scope="module")
def owns(publish, tmp_path_factory):
    """Each architecture, with another spelling of SIDs and another mix of parts."""
    tokenizer, vectors = tiny_tokenizer(sid_names(12)), np.random.default_rng(0).normal(size=(COUNT, WIDTH)).tolist()
    events = {"events": events_for(World(3, COUNT).items), "config": TINY | {"decoder": {}}, "holdout": True}
    arguments = {
        "t5": (tiny_model("t5"), tokenizer, TEXT, lambda own, sid: sid, {}),
        "llama": (tiny_model("llama"), tokenizer, TEXT, lambda own, sid: "".join(sid), events),
        "qwen2": (
            *(tiny_model("qwen2", bos_token_id=7), None, {"max_items": 2}, Own.ids_of),
            {"columns": {"embedding": pa.array(vectors)}},
        ),
        "qwen3": (tiny_model("qwen3"), tokenizer, TEXT, lambda own, sid: json.dumps(sid), {}),
    }
    made = {}

    def own(kind):
        if kind not in made:
            made[kind] = publish_own(
                publish, tmp_path_factory.mktemp(kind), *arguments[kind][:-1], **arguments[kind][-1]
            )
        return made[kind]

    return own


@pytest.fixture(params=["t5", "llama", "qwen2", "qwen3"])
def own(request, owns):
    return owns(request.param)


def check_exhaustive(own, model, count, edited=True):
    pairs, sids = own.requests(max(count, 2))[:count], own.sids
    if edited:
        (paused, moved, *_), spell = sorted(pairs[0][1]), list if own.tokenizer else own.ids_of
        model.pause([paused])
        vector = {"embedding": [1.0] * WIDTH} if "embedding" in own.table.column_names else {}
        model.upsert(
            [{"item_id": id, "sid": spell(sid), "text": "new"} | vector for id, sid in zip(["new", moved], NEW)]
        )
        sids = sids | dict(zip(["new", moved], NEW))
        pairs = [(request, eligible - {paused} | {"new"}) for request, eligible in pairs if "filter" not in request]
        pairs[0][0]["history"] = [paused, "new", moved, "unknown"]
    for (request, eligible), response in zip(pairs, model.retrieve([request for request, _ in pairs]), strict=True):
        assert_promises(request, response, eligible, COUNT)
        assert_alike(response.to_dict(), own.expected(request, eligible, sids), 1e-4)


def test_a_dump_has_the_decoders_tokens(own):
    table = pa.concat_tables(Dump([silvergrace.load(own.path, "cpu")._engine]))
    spell = list if own.tokenizer else own.ids_of
    assert dict(zip(*table.select(["item_id", "sid"]).to_pydict().values())) == {
        id: spell(sid) for id, sid in own.sids.items()
    }


def check_bare(own, recommend):
    pairs = own.requests(3)
    calls = [recommend_call(request) for request, _ in pairs]
    for (_, _, options), (request, _) in zip(calls, pairs):
        options["prompt_ids"] = request.get("prompt_ids")
    for (request, eligible), found in zip(pairs, recommend(calls), strict=True):
        assert_alike(found, own.expected(request, eligible), 1e-4)


def in_torchscript(path, device):
    """Answers calls as a bare host does, but unranked, which `recommend` cannot ask of a model that has a ranker."""
    module = torch.jit.load(path, map_location=device)

    def answer(arguments, options):
        given = [options.get("filter"), options["exclude"], None, False, None, options["prompt_ids"]]
        with torch.jit.optimized_execution(False):
            ids, scores, _ = module.answer(module.codec(*arguments, *given))
        return {"ids": ids, "scores": scores.tolist()}

    return lambda calls: [answer(*call[1:]) for call in calls]


def test_every_back_end_agrees_with_transformers_before_and_after_edits(own, load, interpreted):
    model = load(own.path)
    if not interpreted:
        check_exhaustive(own, model, 8, edited=False)
    check_exhaustive(own, model, 1 if interpreted else 8)


def test_a_hosts_front_end_makes_prompts_of_published_and_upserted_items(owns):
    own = owns("t5")
    stage, (first, second, *_) = Stage(silvergrace.load(own.path, "cpu")), own.sids

    async def steps():
        stage.upsert({"item_id": "new", "sid": list(NEW[0]), "text": "new"})
        for given in ({"history": [first, "new", second]}, {"prompt_ids": [3, 4, 5]}):
            assert await stage.assert_as_retrieve(given | {"time": 0})
            assert stage.received == [(True, False)]

    stage.run(steps)


def test_the_scripted_file_agrees_with_transformers(own, device):
    check_bare(own, in_torchscript(own.path, device))  # the real models are run in a process that has only torch


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_with_added_tokens(name, publish, tmp_path, device):
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(name), TEXT | {"item": "[{sid}]"}
    if "t5" in name:
        peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    else:
        peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        prompt["text"] = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt["text"]}], tokenize=False, add_generation_prompt=True
        )
    tokenizer.add_tokens(sid_names(12))
    torch.manual_seed(0)
    peer.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    own = publish_own(publish, tmp_path, peer, tokenizer, prompt, lambda own, sid: sid)
    for where, backend in {("cpu", "torch"), ("cpu", "auto"), (device.type, "auto")}:
        check_exhaustive(own, silvergrace.load(own.path, where, backend), 4)
    check_bare(own, lambda calls: run_bare(own.path, device, calls))


def test_prompts_are_padded_to_a_few_graphs_and_passes_hold_what_memory_allows(owns, monkeypatch):
    own = owns("qwen3")
    model, pairs = silvergrace.load(own.path, "cpu", "torch"), own.requests(6)
    pairs[2][0]["prompt_ids"] = list(range(70))
    executor = model._engine.snapshot.executor
    executor.captures = True
    monkeypatch.setattr(graphs, "capture", lambda work, pool: work)
    monkeypatch.setattr(prompt_sizes, "PASS_BYTES", 3 * executor.prompts.request_bytes(32))
    for (request, eligible), response in zip(pairs, model.retrieve([request for request, _ in pairs])):
        assert_alike(response.to_dict(), own.expected(request, eligible), 1e-4)
    assert {(size, widths.tokens - 1) for size, _, widths in executor._replays} == {(2, 32), (1, 32), (1, 128)}


@pytest.mark.parametrize("limit", ["LONG_GRAPHS", "LONG_BYTES"])
def test_long_prompts_get_only_so_many_graphs_and_are_answered_without(owns, monkeypatch, limit):
    own = owns("t5")
    model, (request, eligible) = silvergrace.load(own.path, "cpu", "torch"), own.requests(2)[0]
    executor = model._engine.snapshot.executor
    executor.captures, sizes = True, executor.prompts
    monkeypatch.setattr(graphs, "capture", lambda work, pool: work)
    room = {"LONG_GRAPHS": 2, "LONG_BYTES": sizes.request_bytes(64) + sizes.request_bytes(128)}
    monkeypatch.setattr(prompt_sizes, limit, room[limit])
    for length in (40, 70, 130, 100, 9):
        asked = request | {"prompt_ids": list(range(length))}
        assert_alike(model.retrieve([asked])[0].to_dict(), own.expected(asked, eligible), 1e-4)
    assert {widths.tokens - 1 for _, _, widths in executor._replays} == {sizes.usual[0], 64, 128}

    encoded = model._engine.prepare(request).encoded
    tokens = np.zeros(16_385, np.int32)
    padded = {length: sizes.padded(encoded.replace(tokens=tokens[: 1 + length])) for length in range(1, 16_385)}
    assert len(set(padded.values())) <= 32
    assert all(length <= size <= max(1.25 * length, length + 64) for length, size in padded.items())
    assert (padded[1000], padded[5000]) == (1024, 5120)


def test_fp8_stays_near_the_scores_of_transformers(owns, publish, device):
    own = owns("t5")
    path = publish(own.table, {"prompt": TEXT, "compression": {"weights": "fp8"}}, device, decoder=own.folder)
    (request, eligible), model = own.requests(2)[0], silvergrace.load(path, device)
    found, expected = model.retrieve([request])[0].to_dict(), own.expected(request, eligible)
    assert model.manifest["own_parts"]["decoder"]["weights"] == "fp8"
    assert 1e-3 < abs(found["scores"] - expected["scores"]).max() < 0.3
    assert set(found["ids"]) == eligible


def test_a_decoder_alone_has_one_mode_and_explains_by_its_tokens(owns):
    own = owns("t5")
    model, (request, eligible) = silvergrace.load(own.path, "cpu"), own.requests(2)[0]
    assert model.manifest["modes"] == ["generative"]
    for response in model.retrieve([request | {"mode": None, "rank": rank} for rank in (None, False)]):
        assert response.mode == "generative"
        assert_alike(response.to_dict(), own.expected(request, eligible), 1e-4)
    assert model.explain(request, response.ids[2])["score"] == pytest.approx(response.scores[2], abs=1e-4)
    refused = {"mode": "ann", "vector": [1.0], "prompt_ids": [150]}.items()
    for field, value in [*refused, *(("prompt_ids", bad) for bad in ([], [-1], [1.5], "1", [True], [0] * 4097))]:
        with pytest.raises(InputError, match=f"field {field}"):
            model.retrieve([{field: value}])
    for row in [{}, {"sid": "<a_0><b_0>"}, {"sid": "<a_0><b_0><c_99>"}, {"sid": [0, 1, 2]}]:
        with pytest.raises(InputError, match="field sid"):
            model.upsert([{"item_id": "new"} | row])


def test_hybrid_without_a_ranker_fuses_the_two_lists_by_rank(owns):
    own = owns("qwen2")
    model, (request, eligible) = silvergrace.load(own.path, "cpu"), own.requests(2)[0]
    request["vector"] = own.table["embedding"][0].as_py()
    hybrid = request | {"mode": "hybrid", "rank": True}
    decoded, searched, fused, alone = model.retrieve(
        [request, request | {"mode": "ann"}, hybrid, hybrid | {"vector": None}]
    )
    assert_alike(decoded.to_dict(), own.expected(request, eligible), 1e-4)
    assert (alone.mode, alone.ids) == ("generative", decoded.ids)
    # The decoder fills half of the candidates, which here are the whole catalog.
    lists = decoded.ids[: COUNT // 2], searched.ids
    scores = {id: sum(1 / (61 + ids.index(id)) for ids in lists if id in ids) for id in eligible}
    assert set(fused.ids) == eligible
    np.testing.assert_allclose(fused.scores, [scores[id] for id in fused.ids], 0.02)
    assert_promises(hybrid, fused, eligible)
    with pytest.raises(InputError, match="field rank"):
        model.retrieve([request | {"mode": None}])


def test_towers_are_trained_beside_the_decoder_and_compared_with_it(owns, tmp_path):
    own = owns("llama")
    model, (requests, eligible) = silvergrace.load(own.path, "cpu"), own.world.requests(2, 9)
    for request, response, allowed in zip(requests, model.retrieve(requests), eligible):
        assert_promises(request, response, allowed, COUNT)
    assert "decoder" not in model.manifest["training"]
    report = compare(owns("t5").path, events_for(own.world.items), against=own.path, out=tmp_path, device="cpu")
    assert list(report["arms"]) == ["generative", "against", "popularity"]


@pytest.mark.parametrize("role", ["encoder", "ranker"])
def test_own_parts_combine_with_events_and_outlast_a_refresh_and_upserts(owns, publish, monkeypatch, role):
    own, more = owns("llama"), {"ranker": Plain(ranks=True)}
    first = own.path
    if role == "encoder":
        own, more = owns("qwen2"), {}
        options = {"decoder": own.folder, "encoder": Plain(ranks=False), "events": events_for(own.world.items)}
        first = publish(own.table, {"prompt": own.prompt}, **options)
    reads, read = [], artifact.read
    monkeypatch.setattr(artifact, "read", lambda path: reads.append(path) or read(path))
    more |= {"events": events_for(own.world.items, 80), "epochs": 1}
    model = silvergrace.load(publish(own.table, {}, from_model=first, **more), "cpu")
    assert reads == [first]
    assert model.manifest["modes"] == list(MODES)
    assert model.manifest["own_parts"].keys() == {"decoder", role}
    assert (role == "encoder") == (model._engine.module.pipeline.encoder is None)
    requests, eligible = own.world.requests(2, 9)
    for request, response, allowed in zip(requests, model.retrieve(requests), eligible):
        assert_promises(request, response, allowed, COUNT)
    check_exhaustive(own, model, 3)


def test_from_keeps_the_decoder_folds_edits_and_takes_a_formula_of_its_scores(owns, publish):
    own = owns("t5")
    host, sids = Recorded(own.path), own.sids | {"new": NEW[0]}
    host.upsert([{"item_id": "new", "sid": NEW[0], "bid": 40}])
    table = own.table.drop_columns("score").append_column("bid", pa.array(range(1, COUNT + 1)))
    config = {"value": {"formula": "score + log(bid)"}, "retrieval": {"beams": [2, 2, 2]}}
    model = silvergrace.load(publish(Edited(table, host.edits()), config, from_model=own.path), "cpu")
    request, eligible = own.requests(2)[0]
    chosen = [*sorted(eligible)[1:], "new"]  # which are all scored, though the beam is 2 wide
    (listed,) = model.retrieve([request | {"candidates": chosen, "filter": None, "fields": ["item_id"]}])
    assert_alike(listed.to_dict(), own.expected(request, chosen, sids), 1e-4)
    assert len(listed.fields["item_id"]) > 2
    request, eligible = own.requests(2)[0]
    request |= {"filter": None, "history": ["new"], "rank": True}
    eligible = own.world.eligible(request) | {"new"}
    (response,), scores = model.retrieve([request]), own.expected(request | {"k": 99}, eligible, sids)
    bids = dict(zip([*own.world.ids, "new"], [*range(1, COUNT + 1), 40]))
    values = {id: score + np.log(bids[id]) for id, score in zip(*scores.values())}
    assert len(response.ids) >= 2
    np.testing.assert_allclose(response.scores, [values[id] for id in response.ids], atol=1e-3)
    lost = min(eligible - set(response.ids))
    assert f"lost its Semantic ID {sids[lost]}" in model.explain(request, lost)["detail"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sid": ["<a_0><b_0><c_0>", "<a_0><b_0><c_12>"]}, "row 3, field sid.* no token '<c_12>'"),
        ({"sid": [[6, 7, 8], [6, 7, 9]]}, "6 is not the id of a token that was added"),
        ({"sid": [["the", "user"], ["has", "seen"]]}, "does not keep the tokens"),
        ({"sid": None}, "needs a sid column"),
        ({"config": {"prompt": {"text": "next"}}}, "{history} once"),
        ({"config": {"prompt": {"max_items": 100}}}, "302 tokens.* 254"),
        ({"config": {"compression": {"weights": "int4"}}}, '"fp8" and nothing else'),
        ({"config": {"retrieval": {"tree": True}}}, "retrieval.tree"),
        ({"shards": 2}, "--shards"),
        ({"decoder": "./nowhere"}, "is not a folder"),
        ({"decoder": None, "config": {"prompt": TEXT}}, "Give --decoder"),
        ({"decoder": None, "events": "given"}, "tokens such as '<a_0>'.*--decoder"),
        ({"decoder": None, "from_model": "own", "config": {"prompt": {"max_items": 1}}}, "add --decoder"),
    ],
)
def test_what_cannot_be_served_is_refused(owns, publish, change, message):
    options = {"decoder": owns("qwen3").folder, "config": {}, "sid": ["<a_0><b_0><c_0>"] * 2} | change
    table = pa.table({"item_id": ["a", "b"], "sid": options.pop("sid") or [None] * 2})
    given = {"events": events_for(table), "from_model": owns("qwen3").path}
    with pytest.raises(InputError, match=message):
        publish(table, **options | {name: given[name] for name in given if name in options})


def test_a_model_that_the_card_cannot_hold_is_refused_with_the_sizes(monkeypatch):
    monkeypatch.setattr(silvergrace.machine.devices, "free_on", lambda device: 2 * 10**9)
    with pytest.raises(InputError, match=r"3\.4 GB on cuda:0, which has 2\.0 GB free"):
        silvergrace.machine.devices.require_on(torch.device("cuda:0"), 34 * 10**8, "The model", "Use another.")
