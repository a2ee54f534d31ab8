"""States of schema 1: what its host could leave, what it could not, and an upgrade that dies."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from silvergrace.serving.storage.interface import EDITS, EXPERIMENTS, PAUSES, STATE
from silvergrace.serving.storage.sqlite.schema import SCHEMA_VERSION, SCHEMAS
from silvergrace.serving.storage.sqlite.snapshots import check
from silvergrace.serving.storage.state import State
from tests.released.models import state_path
from tests.serving.faults import after_each_kill, bytes_of, rows_of
from tests.serving.storage.sqlite.test_damage import assert_refused


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(state_path(1), tmp_path / "old")


@pytest.fixture
def killed(old, tmp_path):
    """With a pause that is only in the log."""
    with closing(sqlite3.connect(old / PAUSES, isolation_level=None)) as database:
        database.execute("INSERT INTO pauses VALUES ('ads', 'item_ids', 'logged')")
        return shutil.copytree(old, tmp_path / "killed")


def empty(folder, *tables):
    with closing(sqlite3.connect(folder / STATE)) as database:
        database.executescript("".join(f"DELETE FROM {table};" for table in tables))


def test_a_reader_sees_the_present_schema_and_changes_nothing(old):
    before = rows_of(old)
    assert sorted(os.listdir(old)) == sorted(SCHEMAS)
    assert bytes_of(old) == bytes_of(state_path(1))
    assert (before["defaults"], len(before["pauses"]), len(before["edits"])) == ({("ads", "1")}, 3, 5)
    State(old).close()
    assert rows_of(old) == before


@pytest.mark.slow
def test_an_upgrade_that_is_killed_at_any_step_loses_nothing_and_keeps_its_copy(killed, in_memory):
    before, folder, seen = rows_of(killed), in_memory / "state", set()
    assert ("ads", "item_ids", "logged", 0) in before["pauses"]
    for _ in after_each_kill(killed, folder, lambda: State(folder).close()):
        seen.add(sum(version == 1 for version in check(folder).values()))
        assert rows_of(folder) == before
        State(folder).close()
        assert rows_of(folder) == rows_of(folder / "schema-1") == before
        assert [set(check(one).values()) for one in (folder, folder / "schema-1")] == [{SCHEMA_VERSION}, {1}]
    assert seen == {0, 1, 2, 3, 4}


@pytest.mark.parametrize(
    ("tables", "absent"), [(["experiments"], [EXPERIMENTS]), (["loaded", "defaults"], [PAUSES, EDITS])]
)
def test_files_that_were_never_made_are_not_missed(old, tables, absent):
    empty(old, *tables)
    for file in absent:
        (old / file).unlink()
    before = rows_of(old)
    State(old).close()
    assert (rows_of(old), set(check(old).values())) == (before, {SCHEMA_VERSION})


@pytest.mark.parametrize("size", [None, 0, 4096, -10])
@pytest.mark.parametrize("file", SCHEMAS)
def test_a_file_that_is_missing_or_cut_short_is_refused(old, file, size):
    (old / "lock").touch()
    (old / file).unlink() if size is None else (old / file).write_bytes((old / file).read_bytes()[:size])
    assert_refused(old, file)


@pytest.mark.parametrize(("tables", "absent"), [([], []), (["loaded", "defaults", "experiments"], [EXPERIMENTS])])
def test_pauses_and_edits_that_are_both_missing_are_refused(old, tables, absent):
    empty(old, *tables)
    (old / "lock").touch()
    for file in (PAUSES, EDITS, *absent):
        (old / file).unlink()
    assert_refused(old, PAUSES)


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 0), lambda path: os.truncate(path, 100)])
def test_a_log_that_is_missing_or_cut_short_is_refused(killed, damage):
    (killed / "lock").touch()
    damage(killed / f"{PAUSES}-wal")
    assert_refused(killed, f"{PAUSES}-wal")


def test_a_file_from_before_the_upgrade_is_refused_after_it(old):
    State(old).close()
    shutil.copy(old / "schema-1" / PAUSES, old)
    assert_refused(old, PAUSES)
