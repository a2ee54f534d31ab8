"""A host that starts on an earlier release's state knows all that the host which wrote it knew."""

import json
import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from silvergrace.serving.databases import SCHEMA_VERSION, SCHEMAS, open_database
from tests.end_to_end.worlds import assert_alike
from tests.released.models import record_of, state_path
from tests.serving.hosts import serving


def assert_holds(found, recorded):
    """A later release may add fields."""
    if isinstance(recorded, dict):
        for field, value in recorded.items():
            assert_holds(found[field], value)
    elif isinstance(recorded, list):
        for one, other in zip(found, recorded, strict=True):
            assert_holds(one, other)
    else:
        assert found == (pytest.approx(recorded) if isinstance(recorded, float) else recorded)


@pytest.mark.parametrize("version", range(1, SCHEMA_VERSION + 1))
def test_the_host_answers_as_recorded(version, tmp_path):
    """If the state is missing, run `python -m tests.released.make`."""
    path = state_path(version)
    first, *cases = json.loads(record_of(path).read_text())
    (tmp_path / "ads").mkdir()
    for url, name in first["store"].items():
        shutil.copy(path.with_name(name), tmp_path / url)
    state = shutil.copytree(path, tmp_path / os.fsdecode(b"\xe9tat"))  # a path need not be UTF-8
    with serving(tmp_path, "--state", state) as host:
        for case in cases:
            if "call" in case:
                method, route, body = case["call"]
                assert_holds(host.manage(method, route, body=body).json, case["reply"])
            else:
                found, expected = host.predict(case["request"]).json, case["response"]
                assert_alike(found, expected)
                assert [found.get(name) for name in ("arm", "mode")] == [expected.get(name) for name in ("arm", "mode")]


@pytest.mark.parametrize("file", SCHEMAS)
def test_the_schema_changes_only_with_its_version_and_every_table_is_recorded(file, tmp_path):
    copy = shutil.copy(state_path(SCHEMA_VERSION) / file, tmp_path / "recorded.db")
    with closing(sqlite3.connect(copy)) as recorded, closing(open_database(tmp_path / file)) as new:
        for query in ("PRAGMA user_version", "SELECT name, sql FROM sqlite_master"):
            assert new.execute(query).fetchall() == recorded.execute(query).fetchall()
        for (table,) in new.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            assert recorded.execute(f"SELECT * FROM {table}").fetchone()
