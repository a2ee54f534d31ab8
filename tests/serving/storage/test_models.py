"""A state that holds changes for a model of another name, and the commands that move and drop them."""

import asyncio
import re
import shlex
import shutil
from contextlib import closing

import pytest

from silvergrace import InputError
from silvergrace.cli import main
from silvergrace.serving.storage import models
from silvergrace.serving.storage.interface import PAUSES
from silvergrace.serving.storage.model_repository import ModelRepository
from silvergrace.serving.storage.neighbours import check_copied, neighbours
from silvergrace.serving.storage.state import State
from silvergrace.serving.supervisor.startup import Startup
from silvergrace.serving.supervisor.versions import Versions
from tests.released.models import state_path
from tests.serving.faults import (
    after_each_kill,
    change_every_file,
    experiments_of,
    rows_of,
)


@pytest.fixture
def folder(tmp_path):
    State(folder := shutil.copytree(state_path(1), tmp_path / "my state")).close()
    return folder


def run(*args):
    with pytest.raises(SystemExit) as exit:
        main([str(arg) for arg in args])
    return exit.value.code


def names_in(folder):
    rows = rows_of(folder)
    return {row[0] for table in ("pauses", "edits", "loaded", "defaults") for row in rows[table]}


@pytest.mark.parametrize(("file", "served"), [("shop.pt", "shop.pt"), ("store/shop/1.pt", "store")])
@pytest.mark.parametrize("command", ["move", "drop"])
def test_a_renamed_model_does_not_start_until_a_command_of_the_message_is_run(folder, tmp_path, file, served, command):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    with closing(State(folder)) as state, pytest.raises(InputError, match="pauses or edits for 'ads'") as refused:
        asyncio.run(Startup(Versions(ModelRepository(tmp_path / served), state, [], None), None).run())
    assert run(*shlex.split(re.search(f"`silvergrace (state {command} .*?)`", str(refused.value))[1])) == 0
    assert names_in(folder) == ({"shop"} if command == "move" else set())
    with closing(State(folder)) as state:
        models.check_served(state, ["shop"])
        assert len(experiments_of(state).of("shop" if command == "move" else "ads")) == 2


def test_a_file_gets_its_neighbours_state_by_the_commands_of_the_message(folder, tmp_path):
    folder = folder.rename(tmp_path / "ads.pt.state")
    (tmp_path / "notes.txt.state").mkdir()
    State(tmp_path / "unchanged.pt.state").close()
    (found,), before = neighbours(served := tmp_path / "my shop.pt"), rows_of(folder)
    assert {row[2] for row in before["pauses"]} | {row[1] for row in before["edits"]} == set().union(*found.names)
    for command in re.search("`(.*?)`", str(found.refusal(served)))[1].split(" && "):
        assert run(*shlex.split(command)[1:]) == 0
    assert rows_of(tmp_path / "my shop.pt.state")["pauses"] == {("my shop", *row[1:]) for row in before["pauses"]}


def test_an_empty_database_does_not_start_until_the_stores_folder_is_copied(folder, tmp_path, database_url):
    (tmp_path / "ads").mkdir()
    (tmp_path / "ads/1.pt").touch()
    folder, store = folder.rename(tmp_path / ".state"), ModelRepository(tmp_path)
    with (
        closing(State(database_url)) as state,
        pytest.raises(InputError, match=r"is empty, and .*\.state holds pauses"),
    ):
        asyncio.run(Startup(Versions(store, state, [], None), None).run())
    assert run("state", "copy", folder, database_url) == 0
    with closing(State(database_url)) as state:
        check_copied(state, store)


def test_a_move_there_and_back_changes_nothing_and_leaves_other_models(folder):
    with closing(State(folder)) as state:
        change_every_file(state, "a", "other")
    before = rows_of(folder)
    assert run("state", "move", folder, "ads", "café") == 0
    assert names_in(folder) == {"café", "other"}
    assert run("state", "move", folder, "café", "ads") == 0
    assert rows_of(folder) == before
    assert (run("state", "drop", folder, "ads"), names_in(folder)) == (0, {"other"})


def test_pauses_are_merged(folder):
    with closing(State(folder)) as state, state.transaction(PAUSES) as writer:
        writer.executemany("INSERT INTO pauses VALUES ('shop', 'item_ids', ?, 0)", [("sku-15",), ("x",)])
    assert run("state", "move", folder, "ads", "shop") == 0
    assert {(row[0], row[2]) for row in rows_of(folder)["pauses"]} == {
        ("shop", id) for id in ("sku-15", "x", "7", "acme")
    }


def test_mistakes_change_nothing(folder, tmp_path, capsys):
    with closing(State(folder)) as state:
        change_every_file(state, "a", "other")
        assert run("state", "drop", folder, "ads") == 2
        assert "another host holds it" in capsys.readouterr().err
    before = rows_of(folder)
    for args, words in [
        (["drop", tmp_path / "absent", "ads"], "not the state of a host"),
        (["drop", folder, "add"], "knows: 'ads', 'other'"),
        (["move", folder, "add", "shop"], "holds nothing for 'add'"),
        (["move", folder, "ads", "ads"], "no new name"),
        (["move", folder, "ads", "store/shop"], "no new name"),
        (["move", folder, "ads", "other"], "both have edits"),
    ]:
        assert (run("state", *args), words in capsys.readouterr().err) == (2, True), args
    assert (rows_of(folder), (tmp_path / "absent").exists()) == (before, False)


@pytest.mark.slow
def test_a_move_that_is_killed_keeps_the_host_from_starting_until_it_is_run_again(folder, in_memory):
    def move(folder=in_memory / "killed"):
        with closing(State(folder)) as state:
            models.move(state, "ads", "shop")

    move(done := shutil.copytree(folder, in_memory / "done"))
    moved = rows_of(done)
    for _ in after_each_kill(folder, in_memory / "killed", move):
        if rows_of(in_memory / "killed") != moved:
            with closing(State(in_memory / "killed")) as state, pytest.raises(InputError, match="state move"):
                models.check_served(state, ["shop"])
            move()
            assert rows_of(in_memory / "killed") == moved
