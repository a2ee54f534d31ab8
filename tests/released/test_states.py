"""A host that starts on an earlier release's state knows all that the host which wrote it knew."""

import itertools
import json
import os
import shutil
from contextlib import closing

import pytest

import silvergrace
from silvergrace.cli.folding import with_edits
from silvergrace.publish import build
from silvergrace.serving.storage.sqlite.schema import SCHEMA_VERSION, SCHEMAS
from silvergrace.serving.storage.sqlite.snapshots import read_only
from silvergrace.serving.storage.sqlite.upgrades import UPGRADES
from silvergrace.serving.storage.state import State
from tests.released.models import RELEASED_SCHEMAS, items, record_of, state_path
from tests.serving.hosts import serving
from tests.worlds import assert_alike

STORAGES = ["folder", "database"]
EDITS_HELD = {1: 5, 2: 10}  # the items with an edit that the original table lacks


def take_intervals(found, recorded):
    """Takes the intervals and p-values for one look out of a record. Those that hold at any look must be wider."""
    now, then = found["analysis"], recorded["analysis"]
    assert (now["sample_ratio"]["p_value"] or 0) >= (then["sample_ratio"].pop("p_value") or 0)
    for metric, earlier in zip(now["metrics"], then["metrics"], strict=True):
        for arm, old in zip(metric["arms"], earlier["arms"], strict=True):
            for field in [field for field in ("interval", "difference_interval") if old[field]]:
                low, high = old.pop(field)
                assert arm[field][0] < low < high < arm[field][1]


def assert_holds(found, recorded):
    """Asserts that all that was recorded is found. A later release may add fields."""
    if isinstance(recorded, dict):
        for field, value in recorded.items():
            assert_holds(found[field], value)
    elif isinstance(recorded, list):
        for one, other in zip(found, recorded, strict=True):
            assert_holds(one, other)
    else:
        assert found == (pytest.approx(recorded) if isinstance(recorded, float) else recorded)


@pytest.mark.parametrize(("version", "storage"), [(1, "folder"), *itertools.product(RELEASED_SCHEMAS[1:], STORAGES)])
@pytest.mark.slow
def test_the_host_answers_as_recorded_and_its_edits_outlive_a_publish(version, storage, tmp_path, request):
    """If the state is missing, run `python -m tests.released.make`."""
    path = state_path(version)
    first, *cases = json.loads(record_of(path).read_text())
    (tmp_path / "ads").mkdir()
    for url, name in first["store"].items():
        shutil.copy(path.with_name(name), tmp_path / url)
    if storage == "folder":
        state = shutil.copytree(path, tmp_path / os.fsdecode(b"\xe9tat"))  # a path need not be UTF-8
    else:
        state = request.getfixturevalue("database_url")
        request.getfixturevalue("postgres").execute(path.with_suffix(".sql").read_text(), state)
    earlier, folded = tmp_path / "ads/1.pt", tmp_path / "folded.pt"
    build(with_edits(items(), state, earlier), from_model=earlier, out=folded, device="cpu")  # before any upgrade
    with serving(tmp_path, "--state", state) as host:
        for case in cases:
            if "call" in case:
                method, route, body = case["call"]
                found = host.manage(method, route, body=body).json
                if version == 1 and "analysis" in case["reply"]:
                    take_intervals(found, case["reply"])
                assert_holds(found, case["reply"])
            else:
                found, expected = host.predict(case["request"]).json, case["response"]
                assert_alike(found, expected)
                assert [found.get(name) for name in ("arm", "mode")] == [expected.get(name) for name in ("arm", "mode")]

        everything = next(case for case in cases if "request" in case)
        build(items(), from_model=earlier, out=tmp_path / "ads/4.pt", device="cpu")
        assert host.promote(4).json["edits_held"] == EDITS_HELD[version]
        assert set(host.predict(everything["request"]).json["ids"]) == set(everything["response"]["ids"])
        model = silvergrace.load(folded, "cpu")
        model.pause(**host.manage("GET", "/catalog/ads").json["paused"])
        assert set(model.retrieve([everything["request"]])[0].ids) == set(everything["response"]["ids"])


def test_every_schema_but_the_present_is_released_and_has_an_upgrade():
    assert SCHEMA_VERSION - RELEASED_SCHEMAS[-1] in (0, 1)
    assert list(UPGRADES) == list(range(1, SCHEMA_VERSION))
    assert all(steps.keys() == SCHEMAS.keys() for steps in UPGRADES.values())


@pytest.mark.parametrize("version", RELEASED_SCHEMAS)
def test_an_upgraded_state_has_the_schema_of_a_new_one_and_every_table_is_recorded(version, tmp_path):
    """So the schema cannot change without an upgrade."""
    old, new = shutil.copytree(state_path(version), tmp_path / "old"), tmp_path / "new"
    for file in SCHEMAS:
        with read_only(old / file) as recorded:
            for (table,) in recorded.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
                assert recorded.execute(f"SELECT * FROM {table}").fetchone()
    with closing(State(old)) as upgraded, closing(State(new)) as made:
        for file in SCHEMAS:
            for query in ("PRAGMA user_version", "SELECT name, sql FROM sqlite_master ORDER BY name"):
                assert upgraded.storage.read(file, query) == made.storage.read(file, query)
