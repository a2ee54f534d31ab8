"""`silvergrace state copy`, and the other commands on a URL."""

import shutil
import sqlite3
import tracemalloc
from contextlib import closing

import pytest

from silvergrace.cli import main
from silvergrace.serving.storage import copying
from silvergrace.serving.storage.interface import EDITS, EXPERIMENTS
from silvergrace.serving.storage.location import parse_location
from silvergrace.serving.storage.state import State
from tests.released.models import state_path
from tests.serving.faults import bytes_of, change_every_file, is_killed, rows_of
from tests.serving.storage.test_contract import ODD


@pytest.fixture
def run(capsys, postgres):
    def run(*args):
        with pytest.raises(SystemExit) as exit:
            main(["state", *map(str, args)])
        said = "".join(capsys.readouterr())
        assert postgres.password not in said
        return exit.value.code, said

    return run


def is_empty(location):
    with closing(State(location)) as state:
        return not any(state.storage.read(one.partition, f"SELECT * FROM {one.name}") for one in copying._tables())


def test_a_released_state_goes_to_a_database_and_back(run, database_url, tmp_path, monkeypatch):
    monkeypatch.setattr(copying, "ROWS_AT_ONCE", 2)
    released, page = state_path(1), ("ads", 7, "bid", 1, b"\0\xff", b"", b"\1")
    before = bytes_of(released), sorted(released.iterdir())
    status, said = run("copy", released, database_url)
    assert (status, "with 3 pauses" in said) == (0, True)
    assert run("copy", released, tmp_path / "upgraded")[0] == 0
    assert (bytes_of(released), sorted(released.iterdir())) == before
    assert rows_of(tmp_path / "upgraded") == rows_of(released)

    for location in (database_url, tmp_path / "upgraded"):
        with closing(State(location)) as state:
            monkeypatch.setattr(state.storage, "now", lambda: 2**60)
            change_every_file(state, ODD)
            with state.transaction(EDITS) as database:
                database.execute("INSERT INTO number_edits VALUES (?, ?, ?, ?, ?, ?, ?)", page)
            with state.transaction(EXPERIMENTS) as database:
                database.execute("INSERT INTO senders VALUES (?, 5)", (2**62,))
    (tmp_path / "back").mkdir()
    assert run("copy", database_url, tmp_path / "back")[0] == 0
    assert rows_of(tmp_path / "back") == rows_of(tmp_path / "upgraded")
    assert all(rows_of(tmp_path / "back").values())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["back", "upgraded"]


def test_a_target_that_holds_anything_and_a_source_that_is_no_state_are_refused(run, location, tmp_path):
    status, said = run("copy", location, tmp_path / "new")
    assert (status, "is not the state of a host" in said, (tmp_path / "new").exists()) == (2, True, False)
    with closing(State(location)) as state:
        change_every_file(state, "mine")
    for source in (state_path(1), location):
        status, said = run("copy", source, location)
        assert (status, "Give a new folder" in said or "Give an empty database" in said) == (2, True)
    assert run("copy", location, tmp_path / "new")[0] == 0
    assert {row[2] for row in rows_of(tmp_path / "new")["pauses"]} == {"mine"}


def test_no_command_runs_beside_a_host(run, location, tmp_path):
    assert run("copy", state_path(1), location)[0] == 0
    commands = [("copy", location, tmp_path / "new"), ("move", location, "ads", "shop"), ("drop", location, "shop")]
    with closing(State(location)) as state:
        state.storage.check_in("host", 30, b"")
        for command in commands:
            status, said = run(*command)
            assert (status, "host" in said, "holds nothing" in said) == (2, True, False)
        state.storage.check_out("host")
    assert [run(*command)[0] for command in commands] == [0, 0, 0]
    assert rows_of(tmp_path / "new") == rows_of(state_path(1))


@pytest.mark.parametrize("kind", ["folder", "database"])
def test_a_host_that_starts_on_the_source_meanwhile_voids_the_copy(run, kind, database_url, tmp_path, monkeypatch):
    folder = shutil.copytree(state_path(1), tmp_path / "released")
    source, target = (folder, database_url) if kind == "folder" else (database_url, tmp_path / "new")
    if kind == "database":
        run("copy", folder, database_url)

    def overtaken(table, *connections, copy=copying._copy):
        if table.name == "outcomes":
            with closing(State(source)) as state:
                change_every_file(state, "late")
        return copy(table, *connections)

    monkeypatch.setattr(copying, "_copy", overtaken)
    status, said = run("copy", source, target)
    assert (status, "host" in said, is_empty(target)) == (2, True, True)


def test_a_copy_that_is_killed_leaves_all_or_nothing(in_memory):
    whole, target = rows_of(state_path(1)), in_memory / "new"
    for step in range(0, 10**4, 23):
        killed = is_killed(lambda: copying.copy_state(state_path(1), target), step)
        if target.exists() or not killed:
            assert (rows_of(target), step > 100) == (whole, True)
            break


def test_memory_does_not_grow_with_the_rows(database_url, in_memory, monkeypatch):
    monkeypatch.setattr(copying, "ROWS_AT_ONCE", 20)
    folder = shutil.copytree(state_path(1), in_memory / "large")
    with closing(sqlite3.connect(folder / "experiments.db")) as database, database:
        database.executemany("INSERT INTO outcome_ids VALUES (9, ?, ?)", [(n, "x" * 2000) for n in range(2000)])
    tracemalloc.start()
    try:
        copying.copy_state(folder, url := parse_location(database_url))
        counts = copying.copy_state(url, in_memory / "back")
        assert tracemalloc.get_traced_memory()[1] < 2 * 10**6 < 2000 * counts["outcome_ids"]
    finally:
        tracemalloc.stop()
