"""`load(state=, name=)`, on states that the tests write. tests/examples/test_deployment.py compares it with a host."""

import asyncio
import multiprocessing
import shutil
import threading
from contextlib import closing

import pytest

import silvergrace
from silvergrace import InputError, StaleError
from silvergrace.live.edits import Cell, Change, Edit
from silvergrace.live.pauses import Names
from silvergrace.serving.following import follower, threads
from silvergrace.serving.storage import models
from silvergrace.serving.storage.copying import copy_state
from silvergrace.serving.storage.edit_log import EditLog
from silvergrace.serving.storage.interface import PAUSES
from silvergrace.serving.storage.pause_log import PauseLog, restart_log
from silvergrace.serving.storage.state import State
from tests.released.models import NOON, artifact_path, state_path
from tests.serving.faults import bytes_of, write
from tests.serving.hosts import wait_until

EVERYTHING = {"user": {"country": "US", "age": 31}, "k": 100, "time": NOON, "mode": "ann"}


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(follower, "MAX_STALE_SECONDS", 3600)  # so that a loaded machine makes no model stale


@pytest.fixture
def state(request, tmp_path):
    """A folder, unless the test asks for `database_url` too."""
    location = request.getfixturevalue("database_url") if "database_url" in request.fixturenames else tmp_path / "state"
    with closing(State(location)) as state:
        models.note_served(state, "ads")
        yield state


def load(location, name="ads"):
    return silvergrace.load(artifact_path(1), "cpu", state=location, name=name)


def stepped(state):
    """A model, and its follower, which reads only when the test has it."""
    model = load(state.location)
    model._engine.threads.stop()
    model._engine.threads.join(60)
    return model, model._engine.follower


def served(model):
    """The ids that a request gets, or None while the model is stale."""
    try:
        return set(model.retrieve([EVERYTHING])[0].ids)
    except StaleError:
        return None


def pause(state, *ids, campaigns=(), name="ads"):
    asyncio.run(PauseLog(state, name).pause(Names(list(ids), list(campaigns), [])))


def resume(state, *ids, campaigns=()):
    asyncio.run(PauseLog(state, "ads").resume(Names(list(ids), list(campaigns), [])))


def delete(state, id):
    at = state.storage.now()
    asyncio.run(write(EditLog(state, "ads"), [Change(id, Edit(deleted=Cell(None, at)))], at))


def test_it_is_caught_up_at_once_follows_on_and_writes_nothing(state):
    pause(state, "sku-0")
    pause(state, "sku-2", name="other")
    delete(state, "sku-1")
    model = load(state.location)
    assert served(model) & {"sku-0", "sku-1", "sku-2"} == {"sku-2"}
    assert [model.item(f"sku-{n}")["status"] for n in range(3)] == ["paused", "deleted", "serving"]
    delete(state, "sku-2")
    pause(state, "sku-5")
    resume(state, "sku-0")
    before = bytes_of(state.location)
    wait_until(lambda: served(model) & {"sku-0", "sku-2", "sku-5"} == {"sku-0"})
    for change in (model.pause, model.resume, model.delete, model.upsert):
        with pytest.raises(InputError, match="Send it to the host, under /catalog/ads/"):
            change(["sku-5"])
    assert bytes_of(state.location) == before


def test_a_folders_pause_stops_the_very_next_request(state, monkeypatch):
    monkeypatch.setattr(threads, "FOLDER_POLL_SECONDS", 3600)
    model = load(state.location)
    for id in ("sku-0", "sku-2"):
        assert id in served(model)
        pause(state, id)
        assert id not in served(model)


def test_a_wrong_state_or_name_is_never_taken_for_no_pauses(state, tmp_path):
    for location, name, words in [
        (state.location, "add", "knows no model 'add'.* knows: 'ads'"),
        (state.location, None, "name is missing.* knows: 'ads'"),
        (None, "ads", "state: give the folder"),
        ("", "ads", "state: give the folder"),
        (tmp_path / "absent", "ads", "not the state of a host"),
        (tmp_path, "ads", "not the state of a host"),
        (state_path(1), "ads", "has schema 1"),
        ("postgres:/ads:secret@127.0.0.1/ads", "ads", "neither a folder nor a URL"),
    ]:
        with pytest.raises(InputError, match=words):
            load(location, name)
    assert not (tmp_path / "absent").exists()


def test_a_file_that_cannot_honour_a_pause_does_not_answer(state):
    model, steps = stepped(state)
    pause(state, campaigns=["spring"])
    steps.read_pauses()
    with pytest.raises(StaleError, match="no column campaign_id"):
        model.retrieve([EVERYTHING], errors="return")
    with pytest.raises(InputError, match="no column campaign_id"):
        load(state.location)
    resume(state, campaigns=["spring"])
    steps.read_pauses()
    assert served(model)


@pytest.mark.parametrize("fell_behind", [False, True])
def test_a_resume_waits_for_earlier_edits_and_an_edit_for_earlier_pauses(state, fell_behind, monkeypatch):
    def deleted_while_paused():
        pause(state, "sku-0")
        delete(state, "sku-0")
        resume(state, "sku-0", "sku-5")
        if fell_behind:
            with state.transaction(PAUSES) as database:
                restart_log(database)
        steps.read_pauses()

    pause(state, "sku-0", "sku-5")
    model, steps = stepped(state)
    resume(state, "sku-0")
    steps.read_pauses()
    with monkeypatch.context() as patch:  # just after the edits were found unchanged
        patch.setattr(follower, "last_written", lambda *_: deleted_while_paused() or 0)
        steps.read_edits()
    assert served(model) & {"sku-0", "sku-5"} == set()
    pause(state, "sku-10")
    steps.read_edits()
    assert served(model) & {"sku-0", "sku-5", "sku-10"} == {"sku-5"}


@pytest.mark.parametrize("fault", ["dropped", "restored", "replaced"])
def test_a_state_that_has_lost_changes_lifts_no_pause(state, fault, tmp_path):
    folder = state.location
    earlier = shutil.copytree(folder, tmp_path / "earlier")
    pause(state, "sku-0")
    model, steps = stepped(state)
    if fault == "dropped":
        models.drop(state, "ads")
    state.close()
    if fault == "replaced":  # by one whose numbers are no lower
        copy_state(earlier, earlier := tmp_path / "other")
        with closing(State(earlier)) as other:
            pause(other, "sku-5")
    if fault != "dropped":
        shutil.rmtree(folder)
        earlier.rename(folder)
    with pytest.raises(StaleError, match="Load the model again"):
        [steps.read_pauses(), steps.read_edits()]
    assert served(model) is None


def test_a_read_only_role_follows_is_stale_out_of_touch_and_recovers(state, database_url, postgres, proxy, monkeypatch):
    role = f"reader_{database_url.rpartition('/')[2]}"
    grants = f"GRANT USAGE ON SCHEMA silvergrace TO {role}; GRANT SELECT ON ALL TABLES IN SCHEMA silvergrace TO {role}"
    postgres.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{postgres.password}'; {grants}", database_url)
    monkeypatch.setattr(threads, "DATABASE_POLL_SECONDS", 600)  # so that only the database's news can wake it
    others = set(threading.enumerate())
    model = load(proxy.url(database_url).replace("//ads:", f"//{role}:"))
    pause(state, "sku-0")
    wait_until(lambda: "sku-0" not in served(model))

    proxy.refusing = True
    proxy.cut()
    pause(state, "sku-5")
    assert "sku-5" in served(model)  # for as long as a replica would
    monkeypatch.setattr(follower, "_now", lambda now=follower._now: now() + follower.MAX_STALE_SECONDS)
    for ask in (lambda: model.retrieve([{}]), lambda: model.explain({}, "sku-5"), lambda: model.item("sku-5")):
        with pytest.raises(StaleError, match="could serve stopped ads") as raised:
            ask()
        assert postgres.password not in str(raised.value)
    proxy.refusing = False
    wait_until(lambda: served(model))
    assert "sku-5" not in served(model)

    model = raised = ask = None
    wait_until(lambda: not postgres.execute(f"SELECT 1 FROM pg_stat_activity WHERE usename = '{role}'"))
    wait_until(lambda: not any(one.name == "silvergrace-follower" for one in set(threading.enumerate()) - others))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_follows_by_itself_and_leaves_its_parent_in_touch(state, database_url):
    model, (ours, theirs) = load(database_url), multiprocessing.Pipe()

    def child():
        theirs.recv()
        theirs.send("sku-0" in served(model))
        wait_until(lambda: "sku-5" not in served(model))

    assert {"sku-0", "sku-5"} <= served(model)
    (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    theirs.close()
    pause(state, "sku-0")
    ours.send(None)
    assert ours.recv() is False  # in its very first answer
    pause(state, "sku-5")
    process.join(180)
    assert process.exitcode == 0
    wait_until(lambda: not served(model) & {"sku-0", "sku-5"})
    assert model._engine.follower.failures == {}
