"""A state that is damaged or partly missing is never taken for an empty one, nor a sound one for damaged."""

import os
import re
import shutil
import sqlite3
from contextlib import closing, suppress

import pytest

from silvergrace import InputError
from silvergrace.serving.limits import HttpError
from silvergrace.serving.storage.edit_log import read_edits
from silvergrace.serving.storage.interface import PAUSES, STATE
from silvergrace.serving.storage.pause_log import pauses_since
from silvergrace.serving.storage.sqlite import database
from silvergrace.serving.storage.sqlite.schema import SCHEMAS
from silvergrace.serving.storage.sqlite.witness import WITNESS
from silvergrace.serving.storage.state import State, open_reader
from tests.serving.faults import (
    after_each_kill,
    bytes_of,
    change_every_file,
    choices_of,
    full_disk,
    remember,
    rows_of,
)

FILES = [WITNESS, *SCHEMAS, *(f"{file}-wal" for file in SCHEMAS)]
DAMAGE = {
    "removed": lambda path, older: path.unlink(),
    "emptied": lambda path, older: os.truncate(path, 0),
    "halved": lambda path, older: os.truncate(path, path.stat().st_size // 2),
    "clipped": lambda path, older: os.truncate(path, max(path.stat().st_size - 10, 0)),
    "overwritten": lambda path, older: shutil.copy(older / path.name, path),
    "replaced": lambda path, older: (path.unlink(), shutil.copy(older / path.name, path)),
}


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    """One state at three times. The copy of an open state is what a kill would leave."""
    root = tmp_path_factory.mktemp("states")
    with closing(State(root / "stopped")) as state:
        change_every_file(state, "a")
    with closing(State(root / "stopped")) as state:
        change_every_file(state, "b")
        shutil.copytree(state.location, root / "older")
        change_every_file(state, "c")
    with closing(State(root / "stopped")) as state:
        change_every_file(state, "d")
        shutil.copytree(state.location, root / "killed")
    return root


def assert_refused(folder, file):
    before = bytes_of(folder)
    for reader in (read_edits, State):
        with pytest.raises(InputError, match=f"{re.escape(str(folder / file))} .*restore the whole folder"):
            reader(folder)
    assert bytes_of(folder) == before


@pytest.mark.parametrize("end", ["stopped", "killed"])
def test_a_copy_of_the_whole_folder_has_everything_and_reading_changes_nothing(states, tmp_path, end):
    folder = shutil.copytree(states / end, tmp_path / "copy")
    assert list(read_edits(folder)["ads"].edits) == list("abcd")
    assert bytes_of(folder) == bytes_of(states / end)
    State(folder).close()
    assert rows_of(folder) == rows_of(states / "stopped")


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("end", "file"), [*(("killed", one) for one in FILES), *(("stopped", one) for one in FILES[:5])]
)
def test_a_damaged_file_is_named_or_nothing_is_lost(states, tmp_path, end, file, damage):
    folder = shutil.copytree(states / end, tmp_path / "state")
    DAMAGE[damage](folder / file, states / "older")
    if file == WITNESS and damage in ("overwritten", "replaced"):
        State(folder).close()
        assert rows_of(folder) == rows_of(states / "stopped")
    else:
        assert_refused(folder, file.removesuffix("-wal"))


@pytest.mark.parametrize("file", SCHEMAS)
def test_an_older_log_or_a_file_of_another_state_is_refused(states, tmp_path, file):
    folder = shutil.copytree(states / "stopped", tmp_path / "state")
    log = shutil.copy(states / "older" / f"{file}-wal", folder)
    assert_refused(folder, file)
    os.remove(log)
    with closing(State(tmp_path / "other")) as other:
        for id in "abcdef":
            change_every_file(other, id)
    shutil.copy(other.location / file, folder)
    assert_refused(folder, file)


def test_a_folder_that_has_lost_every_database_is_refused(states, tmp_path):
    assert_refused(shutil.copytree(states / "killed", tmp_path / "s", ignore=shutil.ignore_patterns("*.db*")), STATE)


def test_a_checkpoint_is_witnessed_and_a_reader_holds_up_no_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "CHECKPOINT_BYTES", 0)
    with closing(State(tmp_path / "state")) as state:
        with state.storage.snapshot(PAUSES) as reader:
            for id in "ab":
                change_every_file(state, id)
            assert reader.execute("SELECT * FROM pauses").fetchall() == []
        older = shutil.copytree(state.location, tmp_path / "older")
        change_every_file(state, "c")
        killed = shutil.copytree(state.location, tmp_path / "killed")
    assert [len(rows_of(folder)["pauses"]) for folder in (older, killed)] == [2, 3]
    shutil.copy(older / PAUSES, killed)
    assert_refused(killed, PAUSES)


@pytest.mark.slow
def test_a_kill_at_any_step_of_making_or_changing_a_state_leaves_a_sound_one(tmp_path, in_memory, monkeypatch):
    monkeypatch.setattr(database, "CHECKPOINT_BYTES", 0)
    (tmp_path / "empty").mkdir()
    folder, acknowledged = in_memory / "state", in_memory / "state/acknowledged"

    def work():
        with closing(State(folder)) as state:
            remember(state, "ads", "1", as_default=True)
            acknowledged.touch()

    for _ in after_each_kill(tmp_path / "empty", folder, work):
        with closing(State(folder)) as state:
            assert choices_of(state).defaults == {"ads": "1"} or not (
                sorted(choices_of(state).loaded) or acknowledged.exists()
            )


@pytest.mark.parametrize("damage", ["removed", "emptied", "overwritten", "replaced"])
@pytest.mark.parametrize("file", [WITNESS, PAUSES, f"{PAUSES}-wal"])
def test_a_file_that_is_damaged_under_a_host_stops_every_change(states, tmp_path, file, damage):
    folder = shutil.copytree(states / "stopped", tmp_path / "state")
    with closing(State(folder)) as state:
        change_every_file(state, "e")
        before = rows_of(folder)
        DAMAGE[damage](folder / file, states / "older")
        for changed in SCHEMAS:
            with pytest.raises(HttpError, match=f"{file} was removed, replaced"), state.transaction(changed):
                pass
    with suppress(InputError):  # the stop must not have made the damage look sound
        assert rows_of(folder) == before
    if (file, damage) == (f"{PAUSES}-wal", "removed"):
        assert rows_of(folder) == before


def test_a_folder_that_is_moved_during_a_transaction_takes_no_change_until_it_is_back(tmp_path):
    with closing(State(tmp_path / "state")) as state:
        with pytest.raises(HttpError, match="was removed"), state.transaction(STATE) as writer:  # noqa: PT012
            writer.execute("INSERT INTO defaults VALUES ('ads', '1')")
            state.location.rename(tmp_path / "moved")
        with pytest.raises(HttpError, match="is missing"):
            pauses_since(open_reader(state.location), "ads")
        (tmp_path / "moved").rename(state.location)
        remember(state, "shop", "1", as_default=True)
        assert choices_of(state).defaults == {"shop": "1"}


def test_a_full_disk_changes_nothing_and_the_state_recovers(tmp_path):
    with closing(State(tmp_path / "state")) as state:
        with full_disk(), pytest.raises(HttpError, match=r"Nothing has changed, as state\.db"):
            remember(state, "ads", "2", as_default=True)
        killed = shutil.copytree(state.location, tmp_path / "killed")
        remember(state, "ads", "1", as_default=False)
    assert [rows_of(folder)["loaded"] for folder in (killed, state.location)] == [set(), {("ads", "1")}]


class FailingSync:
    """A connection whose commits reach the log, and then fail before the index has them, as when a sync fails."""

    def __init__(self, connection, index):
        self.connection, self.index = connection, index

    def __getattr__(self, name):
        return getattr(self.connection, name)

    def commit(self):
        with self.index.open("r+b", 0) as index:
            header = index.read(96)
            self.connection.commit()
            os.pwrite(index.fileno(), header, 0)
        raise sqlite3.OperationalError("disk I/O error")


def test_a_commit_whose_sync_failed_is_not_recovered_from_the_log(tmp_path):
    with closing(State(tmp_path / "state")) as state:
        remember(state, "ads", "1", as_default=True)
        held = state.storage._databases[STATE]
        held._writer = FailingSync(held._writer, state.location / f"{STATE}-shm")
        with pytest.raises(HttpError, match="Nothing has changed"):
            remember(state, "ads", "2", as_default=True)
        with closing(State(shutil.copytree(state.location, tmp_path / "killed"))) as restarted:
            assert choices_of(state).defaults == choices_of(restarted).defaults == {"ads": "1"}


def test_a_commit_that_cannot_be_witnessed_stands_and_is_the_last(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("no space")

    with closing(State(tmp_path)) as state:
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", fail)
            remember(state, "ads", "1", as_default=True)
            with pytest.raises(HttpError, match="Nothing has changed"):
                remember(state, "ads", "2", as_default=True)
        remember(state, "ads", "3", as_default=False)
    assert rows_of(tmp_path)["defaults"] == {("ads", "1")}
