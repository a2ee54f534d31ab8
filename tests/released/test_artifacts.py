"""Files that earlier releases wrote still open, and answer as they did."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import silvergrace
from silvergrace.artifact.archive import FORMAT_VERSION, read_manifest, seal
from silvergrace.artifact.reader import layer_classes
from silvergrace.artifact.shards import read_set, shard_of
from silvergrace.artifact.upgrades import UPGRADES
from tests.bare import recommend_call, run_bare
from tests.released.models import FIRST_FORMATS, KINDS, RELEASED_FORMATS, artifact_path, files_of, record_of
from tests.worlds import assert_alike

PATHS = sorted(Path(__file__).parent.glob("format-*.pt"))
NEVER_SAVED = {"Opaque", "Projection", "Decoder", "DecoderBlock"}  # an interface, a base, and those that are packed

every_path = pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)


def cases_of(path, upserted=False):
    return [case for case in json.loads(record_of(path).read_text()) if ("upsert" in case) == upserted]


def fields_by_id(response):
    return {
        name: dict(zip(response["ids"], values, strict=True)) for name, values in response.get("fields", {}).items()
    }


def assert_as_recorded(model, cases):
    assert cases
    for response, case in zip(model.retrieve([case["request"] for case in cases]), cases, strict=True):
        found, expected = response.to_dict(), case["response"]
        assert_alike(found, expected, 1e-3 if case["request"].get("rank", True) else 0.05)
        assert sorted(found["sources"]) == sorted(expected["sources"])
        assert fields_by_id(found) == fields_by_id(expected)
        assert (found["mode"], found["model_version"]) == (expected["mode"], expected["model_version"])


def test_every_released_format_has_its_files():
    """If not, run `python -m tests.released.make`."""
    wanted = [
        artifact_path(version, kind)
        for version in RELEASED_FORMATS
        for kind in KINDS
        if version >= FIRST_FORMATS.get(kind, 1)
    ]
    assert [path.name for path in wanted if path not in PATHS] == []
    assert FORMAT_VERSION - RELEASED_FORMATS[-1] in (0, 1)
    assert sorted(UPGRADES) == list(range(1, FORMAT_VERSION))


@pytest.mark.slow
def test_the_models_that_a_release_records_hold_every_layer(tmp_path):
    """A new layer needs a place in models.py."""
    held = set()
    for kind, arguments in KINDS.items():
        silvergrace.publish.build(out=(out := tmp_path / f"model-{kind}.pt"), device="cpu", **arguments())
        held |= {layer.original_name for file in files_of(out) for layer in torch.jit.load(file).modules()}
    assert layer_classes().keys() - held == NEVER_SAVED


@every_path
def test_load_answers_as_recorded_and_takes_an_upsert(path, device):
    for file in files_of(path):
        model = silvergrace.load(file, device)
        assert model.manifest["format_version"] == int(path.stem.split("-")[1])
        before, after = ([one for one in cases_of(path, later) if one["file"] == file.name] for later in (False, True))
        assert_as_recorded(model, before)
        model.upsert([after[0]["upsert"]])
        assert_as_recorded(model, after)


@pytest.mark.parametrize("path", [path for path in PATHS if path.is_dir()], ids=lambda path: path.stem)
def test_a_set_is_whole_and_its_items_lie_where_edits_are_sent(path):
    count = len(read_set(path))
    homes = {(case["file"], shard_of(id, count)) for case in cases_of(path) for id in case["response"]["ids"]}
    assert homes == {(f"shard-{index}.pt", index) for index in range(count)}


@pytest.mark.parametrize("path", list(map(artifact_path, RELEASED_FORMATS)), ids=lambda path: path.stem)
def test_a_host_with_only_torch_answers_as_recorded(path, device):
    cases = cases_of(path)
    for found, case in zip(
        run_bare(path, device, [recommend_call(one["request"]) for one in cases]), cases, strict=True
    ):
        assert_alike(found, case["response"])


def test_the_types_that_format_1_declared_in_its_manifest_still_hold(tmp_path):
    manifest = read_manifest(path := Path(shutil.copy(artifact_path(1), tmp_path)))
    manifest["config"]["user_attributes"] = {"Age": "number"}
    seal(path, json.dumps(manifest))
    with pytest.raises(silvergrace.InputError, match="age is declared a number"):
        silvergrace.load(path, "cpu").retrieve([{"user": {"age": "old"}}])


@every_path
def test_publishing_from_it_gives_the_newest_format(path, tmp_path):
    items = KINDS[path.stem.partition("-")[2].partition("-")[2]]()["items"]
    manifest = silvergrace.publish.build(items, from_model=path, out=tmp_path / "model.pt")
    assert manifest["format_version"] == FORMAT_VERSION
    # Another index may find other items, but the weights must score them alike.
    cases = [case for case in cases_of(path) if case["request"].get("rank", True)]
    if manifest["training"]:  # then the ranker scores in every mode, and `ann` reaches every item
        requests = [case["request"] | {"mode": "ann", "k": 100} for case in cases]
    else:  # then `hybrid` gives fused ranks, which depend on what was found
        cases = [case for case in cases if case["request"]["mode"] != "hybrid"]
        requests = [case["request"] | {"k": 100} for case in cases]
    for response, case in zip(silvergrace.load(tmp_path / "model.pt").retrieve(requests), cases, strict=True):
        scores = dict(zip(response.ids, response.scores))
        assert [scores[id] for id in case["response"]["ids"]] == pytest.approx(case["response"]["scores"], abs=0.01)


@pytest.mark.parametrize("kind", ["", "shards"])
def test_a_table_that_has_lost_the_limits_of_a_released_catalog_is_refused(kind, tmp_path):
    items = KINDS[kind]()["items"].drop_columns(["targeting", "start"])
    with pytest.raises(silvergrace.InputError, match="the earlier catalog had start and targeting, and"):
        silvergrace.publish.build(items, from_model=artifact_path(1, kind), out=tmp_path / "model.pt")
