"""The compiled package, in a process without silvergrace or Triton, against `silvergrace.load`."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
import torch

import silvergrace
from silvergrace import InputError
from silvergrace.artifact import check, read
from silvergrace.export.codec import PackageCodec
from silvergrace.export.graph import most_requests
from silvergrace.export.package import export
from silvergrace.export.trial import sample_requests, try_package
from silvergrace.layers.codec.batch import Batch, Stages
from tests.docs.pages import examples
from tests.random_rules import TYPED, TYPES, Node, as_keys, random_rule, random_user, verdict
from tests.worlds import MODES, NOON, PARTIAL, TINY, WIDTH, assert_alike, events_for, table_of, vector_catalog

K = 129
ENDED = [f"ended-{number}" for number in range(40)]
COLLIDING = {"filter": {"exact_planes": 2, "bloom_bits": 2}}
PREFIX = {"retrieval": PARTIAL["retrieval"] | {"matcher": "prefix", "vectors": 2}}
CONFIGS = {
    "default": COLLIDING | {"value": {"formula": "relevance + bid / 100"}},
    "fp8": {"compression": {"weights": "fp8", "max_recall_loss": 1}},
    "int4": {"compression": {"weights": "int4", "sparsity": "2:4", "max_recall_loss": 1}} | PREFIX,
    "vectors": None,  # with circles, versions and caseless text, in rules and in filters
    "vectors-for-a-cpu": None,
}


def run_package(path, batches):
    calls = [
        [{"history": []} | one | {"user": as_keys(one.get("user", {})), "time": float(one["time"])} for one in batch]
        for batch in batches
    ]
    command = [sys.executable, "-I", Path(__file__).with_name("package_host.py"), path]
    result = subprocess.run(command, input=json.dumps(calls), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "mismatch" not in result.stderr
    return json.loads(result.stdout)


def typed_case(rng):
    """A random rule, or else TRUE so that much is eligible, and attributes of the types that it tests."""
    rule = random_rule(rng, 1, TYPED) if rng.random() < 0.7 else Node("TRUE", "constant", (True,))
    return rule, random_user(rng, TYPED)


@pytest.mark.slow  # a CPU takes minutes to compile each
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.gpu] * (kind != "default")) for kind in CONFIGS]
)
def test_a_package_answers_as_load_does(kind, world, publish, device, tmp_path, monkeypatch, capsys):
    items, modes = world.items.append_column("bid", pa.array(range(len(world.ids)))), MODES
    campaigns = {id: [None, "c1", "c2", "c3"][at % 4] for at, id in enumerate(world.ids)}
    items = items.append_column("campaign_id", [list(campaigns.values())])
    rng, device = random.Random(0), torch.device("cpu") if kind == "vectors-for-a-cpu" else device
    ads = {id: typed_case(rng) for id in world.ids}
    if CONFIGS[kind] is None:
        vectors = torch.randn(len(items), WIDTH, generator=torch.Generator().manual_seed(0))
        rows = [
            {"item_id": id, "embedding": vector, "targeting": rule.text, "campaign_id": campaigns[id]} | as_keys(cells)
            for (id, (rule, cells)), vector in zip(ads.items(), vectors.tolist())
        ]
        items = table_of(rows).append_column("country", world.items["country"])
        path, modes = publish(items, {"user_attributes": TYPES, "item_attributes": TYPES}), ["ann"]
    else:
        events = events_for(pa.table({"item_id": [*world.ids, *ENDED]}), 400)
        path = publish(items, TINY | PARTIAL | CONFIGS[kind], events=events, users=world.users)
    package = tmp_path / "new folder" / "model.pt2"
    options = ["--out", package, "--k", str(K), "--cap", "--device", str(device)]
    done = subprocess.run([sys.executable, "-m", "silvergrace", "export", path, *options], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert os.listdir(package.parent) == ["model.pt2"]

    model, most = silvergrace.load(path, device), most_requests(device)
    requests, eligible = world.requests(1, 2 * most + 48, modes)
    for turn, request in enumerate(requests):
        if CONFIGS[kind] is None:
            filter, user = typed_case(rng)
            request |= {"filter": filter.text, "user": user}
            passing = {id for id, (rule, cells) in ads.items() if verdict(rule, user) and verdict(filter, cells)}
            eligible[turn] = passing - set(request["exclude"])
        request |= {"k": min(request["k"], K)} | ({"cap": {"country": 2}} if turn % 7 == 0 else {})
        request["history"] = request.get("history", []) + ENDED[turn % 50 :][:3]
        if turn % 5 == 1:
            request["exclude_campaigns"] = ["c1", "c3"]
            eligible[turn] = {id for id in eligible[turn] if campaigns[id] in (None, "c2")}
        if turn % 4 == 1 and request["mode"] != "generative":
            request["candidates"] = world.ids[turn : 3 * turn - 2]
            eligible[turn] &= set(request["candidates"])
    cuts = [0, 1, 2, 3, 5, 16, 48, 48 + most, len(requests)]
    batches = [requests[start:stop] for start, stop in zip(cuts, cuts[1:])]  # noqa: RUF007
    *answers, too_many = run_package(package, [*batches, requests[: most + 1]])
    assert too_many.endswith(f"a batch has from 1 to {most} requests, not {most + 1}.")
    found, expected = [one for batch in answers for one in batch], model.retrieve(requests)
    assert all(set(one["ids"]) <= allowed for one, allowed in zip(found, eligible, strict=True))
    same = [one["ids"] == other.ids and one["sources"] == list(other.sources) for one, other in zip(found, expected)]
    if kind in ("fp8", "int4"):  # in bfloat16, rounding moves items over the beam's edge
        assert sum(same) > 0.7 * len(same)
    else:
        assert sum(same) > 0.9 * len(same)
        for one, other in zip(found, expected):
            assert_alike(one, other.to_dict(), 1e-4)

    manifest = check(package)
    assert manifest.pop("export").items() >= {"device": device.type, "k": K, "cap": True}.items()
    assert manifest["forward"]["found"]["rows"].startswith(f"int64 [B, {K}]")
    assert "*" not in manifest["forward"]["batch"]["history"]
    assert manifest | {"forward": model.manifest["forward"]} == model.manifest
    with pytest.raises(InputError, match="is a compiled package"):
        silvergrace.load(package)
    if kind == "default":
        monkeypatch.chdir(package.parent)
        exec(examples("docs/artifact.md", "A compiled package")[1][1], {})
        assert capsys.readouterr().out.startswith(f"{model.manifest['model_version']} [['")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"k": 11}, "at most 10 results. Export it with --k 11"),
        ({"mode": "hybrid"}, "exported without 'hybrid'"),
        ({"mode": "generative"}, "exported without 'generative'"),
        ({"cap": {"country": 1}}, "Export it with --cap"),
        ({"fields": ["age"]}, "gives only ids and scores"),
        ({"filter": "colour = 'red'"}, "no column"),
        ({"time": NOON * 1000.0}, "field time"),
    ],
)
def test_the_codec_refuses_what_was_not_compiled(world_file, fields, message):
    codec = PackageCodec(read(world_file)[1].codec, Stages(10, False, True, True, False), 32, "cpu")
    request = {"history": [], "user": {}, "k": 10, "mode": "ann", "time": float(NOON)}
    assert codec.encode(**request).k == 10
    with pytest.raises(InputError, match=message):
        codec.encode(**request | fields)


def test_the_codec_refuses_more_candidates_than_the_beam_is_sure_of(world, world_file):
    codec = PackageCodec(read(world_file)[1].codec, Stages(10, True, True, True, False), 32, "cpu", beam=5)
    request = {"history": [], "user": {}, "k": 10, "mode": "generative", "time": float(NOON)}
    assert len(codec.encode(**request, candidates=world.ids[:5]).candidates) == 5
    assert len(codec.encode(**request | {"mode": "hybrid"}, candidates=world.ids[:6]).candidates) == 6
    with pytest.raises(InputError, match="scores at most 5"):
        codec.encode(**request, candidates=world.ids[:6])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda found: found._replace(rows=found.rows.roll(1, 0)), "not eligible"),
        (lambda found: found._replace(scores=found.scores + 0.1), "scores"),
        (lambda found: found._replace(rows=found.rows * 0 - 1, scores=found.scores - torch.inf), "scores"),
        (lambda found: found._replace(rows=found.rows * 0 - 1), "items"),
    ],
)
def test_a_package_that_answers_wrongly_would_be_caught(world_file, change, message):
    module, stages = read(world_file)[1], Stages(50, True, True, True, False)
    codec = PackageCodec(module.codec, stages, 32, "cpu")
    batch = Batch(*codec.tensors(sample_requests(codec, 8)))

    def right(*tensors):
        return module.pipeline(Batch(*tensors), stages)

    try_package(right, module.pipeline, stages, batch)
    with pytest.raises(AssertionError, match=message):
        try_package(lambda *tensors: change(right(*tensors)), module.pipeline, stages, batch)
    with pytest.raises(AssertionError, match="not eligible"):  # as a package that ignored exclusions
        try_package(lambda *_: right(*batch), module.pipeline, stages, batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": Path("model.pt")}, r"named \*\.pt2"),
        ({"k": 0}, "--k must be from 1 to 16384"),
        ({"k": 16385}, "--k must be from 1 to 16384"),
        ({"mode": "anns"}, "is not a mode"),
        ({"mode": "generative"}, "has no decoder"),
        ({"model": Path("missing.pt")}, "does not exist"),
        ({"CXX": "no-such-compiler"}, "needs a C\\+\\+ compiler"),
    ],
)
def test_a_mistake_leaves_the_earlier_package(publish, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CXX", options.get("CXX", sys.executable))
    (out := Path("model.pt2")).write_text("earlier")
    arguments = {"model": publish(vector_catalog([[1, 0]])), "out": out, "k": 5, "mode": "hybrid"}
    with pytest.raises(InputError, match=message):
        export(**{name: options.get(name, value) for name, value in arguments.items()}, cap=False, device="cpu")
    assert os.listdir() == ["model.pt2"]
    assert out.read_text() == "earlier"
