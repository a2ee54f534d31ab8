"""The state's folder and files."""

import sqlite3
from contextlib import closing

import pytest

from silvergrace import InputError
from silvergrace.serving import state as state_file
from silvergrace.serving.experiments import ledger as ledger_file
from silvergrace.serving.experiments.ledger import Ledger
from silvergrace.serving.state import State, snapshot


def test_another_process_reads_while_the_host_writes(host, store):
    with snapshot(store / ".state" / state_file.FILE) as before:
        assert before.execute("SELECT * FROM defaults").fetchall() == [("ads", "9")]
        assert host.promote(10).status == 200
        with snapshot(store / ".state" / state_file.FILE) as after:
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


@pytest.mark.parametrize("module", [state_file, ledger_file])
def test_a_newer_schema_is_refused(tmp_path, module):
    with closing(sqlite3.connect(tmp_path / module.FILE)) as database:
        database.execute(f"PRAGMA user_version = {module.SCHEMA_VERSION + 1}")
    with pytest.raises(InputError, match=f"{module.FILE} was written by a newer"), closing(State(tmp_path)) as state:
        Ledger(state).open()
