"""The state's folder and files."""

import sqlite3
from contextlib import closing

import pytest

from silvergrace import InputError
from silvergrace.serving.catalog.record import read_edits
from silvergrace.serving.databases import SCHEMA_VERSION, SCHEMAS, STATE, snapshot
from silvergrace.serving.state import State


def test_another_process_reads_while_the_host_writes(host, store):
    with snapshot(store / ".state" / STATE) as before:
        assert before.execute("SELECT * FROM defaults").fetchall() == [("ads", "9")]
        assert host.promote(10).status == 200
        with snapshot(store / ".state" / STATE) as after:
            assert after.execute("SELECT * FROM defaults").fetchall() == [("ads", "10")]
    held = [file.path for child in host.children() for file in child.open_files()]
    assert not [path for path in held if path.endswith(".state/lock")]


def test_a_lazy_folder_is_made_at_the_first_change_and_by_one_host_only(tmp_path):
    first, second = State(tmp_path / "s", lazy=True), State(tmp_path / "s", lazy=True)
    assert (first.defaults(), list(tmp_path.iterdir())) == ({}, [])
    first.remember("ads", "1", as_default=True)
    assert first.read("PRAGMA journal_mode") + first.read("PRAGMA synchronous") == [("wal",), (2,)]
    with pytest.raises(InputError, match="another host holds it"):
        State(tmp_path / "s", lazy=True)
    first.close()
    with pytest.raises(InputError, match="another host has made it"):
        second.remember("ads", "2", as_default=True)
    with closing(State(tmp_path / "s", lazy=True)) as third:
        assert third.defaults() == {"ads": "1"}


def test_a_folder_that_cannot_be_made_fails_only_a_change(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    state = State(tmp_path / "file/s", lazy=True)
    assert state.loaded() == []
    with pytest.raises(InputError, match="Give --state"):
        state.remember("ads", "1", as_default=True)


@pytest.mark.parametrize("reader", [State, read_edits])
@pytest.mark.parametrize("file", SCHEMAS)
def test_a_newer_schema_in_any_file_is_refused_and_no_database_is_touched(tmp_path, file, reader):
    with closing(sqlite3.connect(tmp_path / file)) as database:
        database.execute(f"PRAGMA user_version = {SCHEMA_VERSION + 1}")
    before = (tmp_path / file).read_bytes()
    with pytest.raises(InputError, match=f"{file} has schema version {SCHEMA_VERSION + 1}, which is newer.*Upgrade"):
        reader(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.glob("*.db")} == {file: before}


@pytest.mark.parametrize("kept", [0, 4096])
def test_a_damaged_database_is_named(tmp_path, kept):
    State(tmp_path).close()
    data = (tmp_path / STATE).read_bytes()
    (tmp_path / STATE).write_bytes(data[:kept].ljust(len(data), b"?"))
    with pytest.raises(InputError, match=f"{STATE} cannot be read"), closing(State(tmp_path)) as state:
        state.defaults()


def test_the_edits_of_a_folder_that_is_no_state_are_refused(tmp_path):
    with pytest.raises(InputError, match="not the state of a host"):
        read_edits(tmp_path)
