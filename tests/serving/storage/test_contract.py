"""What every implementation of `Storage` must do. To add one, give the fixture `location` a parameter."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from silvergrace import InputError
from silvergrace.live.edits import Cell, Change, Edit
from silvergrace.live.pauses import Names
from silvergrace.live.times import VersionTimes
from silvergrace.serving.experiments import store
from silvergrace.serving.experiments.assignment import user_key
from silvergrace.serving.experiments.schemas import Arm, Outcome, Receipt
from silvergrace.serving.limits import HttpError
from silvergrace.serving.storage import choices, models, pause_log
from silvergrace.serving.storage.edit_log import EditLog, edits_since, read_edits
from silvergrace.serving.storage.interface import EDITS, EXPERIMENTS, PARTITIONS, PAUSES, STATE
from silvergrace.serving.storage.pause_log import PauseLog, pauses_since, read_pauses
from silvergrace.serving.storage.state import State, open_reader
from tests.serving.faults import (
    change_every_file,
    choices_of,
    experiments_of,
    is_killed,
    put_experiment,
    remember,
    write,
)

ODD = "é'\"?%s; -- $1\\\0\1\2\n"
ROWS = {  # a table of each partition, and a row for it
    STATE: ("loaded", ("ads", ODD)),
    PAUSES: ("pauses", ("ads", "item_ids", ODD, 1)),
    EDITS: ("edits", ("ads", ODD, 2**62, None, "{}")),
    EXPERIMENTS: ("outcomes", (1, 2**63 - 1, -1, 0.1 + 0.2, 1)),
}


@pytest.fixture
def state(location):
    with closing(State(location)) as state:
        yield state


@pytest.fixture
def reader(state):
    with closing(open_reader(state.location)) as reader:
        yield reader


def insert(database, partition):
    table, row = ROWS[partition]
    database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)


def select(partition):
    return f"SELECT * FROM {ROWS[partition][0]}"


def seen(state, partition):
    """The table's rows, on which every way of reading agrees."""
    rows = state.storage.read(partition, select(partition))
    with closing(open_reader(state.location)) as reader:
        for snapshot in (state.storage.snapshot, reader.snapshot, reader.checked_snapshot):
            with snapshot(partition) as database:
                assert list(database.execute(select(partition))) == rows
    return rows


@pytest.mark.parametrize("partition", PARTITIONS)
def test_a_change_is_seen_once_its_block_ends_but_not_by_an_earlier_snapshot(state, reader, partition):
    before = state.storage.number(partition)
    with reader.snapshot(partition) as earlier:
        with state.transaction(partition) as database:
            insert(database, partition)
            assert database.execute(select(partition)).fetchall() == [ROWS[partition][1]]
            assert seen(state, partition) == []
        assert seen(state, partition) == [ROWS[partition][1]]
        assert earlier.execute(select(partition)).fetchall() == []
    state.storage.verify()
    assert state.storage.roster().numbers.get(partition, before + 1) == state.storage.number(partition) == before + 1


@pytest.mark.parametrize("error", [InputError, KeyboardInterrupt, HttpError])
def test_a_transaction_that_fails_changes_nothing_and_the_next_works(state, error):
    with pytest.raises(error), state.transaction(PAUSES) as database:  # noqa: PT012
        insert(database, PAUSES)
        if error is not HttpError:
            raise error("refused")
        insert(database, PAUSES)  # which the database refuses
    assert seen(state, PAUSES) == []
    with state.transaction(PAUSES) as database:
        insert(database, PAUSES)
    assert len(seen(state, PAUSES)) == 1


def test_an_acknowledged_change_outlives_its_process_and_an_unfinished_one_does_not(location):
    def work():
        state = State(location)
        for partition in (STATE, PAUSES, EXPERIMENTS):
            with state.transaction(partition) as database:
                insert(database, partition)
        work.unfinished = state.transaction(EDITS)  # kept, so that nothing is closed or rolled back
        insert(work.unfinished.__enter__(), EDITS)

    assert not is_killed(work, step=-1)
    with closing(State(location, must_exist=True)) as state:
        assert [len(seen(state, partition)) for partition in (STATE, PAUSES, EXPERIMENTS, EDITS)] == [1, 1, 1, 0]


def test_transactions_take_turns(state):
    def add_one(_):
        with state.transaction(EXPERIMENTS) as database:
            (count,) = database.execute("SELECT count(*) FROM outcomes").fetchone()
            database.execute("INSERT INTO outcomes VALUES (1, ?, 0, 0, 0)", (count,))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(20)))
    assert len(seen(state, EXPERIMENTS)) == 20


def test_a_pause_passes_an_edit_that_is_being_written_and_closing_waits_for_the_queue(location):
    began, paused, state = threading.Event(), threading.Event(), State(location)

    def slow_edit(database):
        insert(database, EDITS)
        began.set()
        assert paused.wait(30)

    async def run():
        queued = [
            state.commit(EDITS, slow_edit),
            state.commit(EDITS, lambda one: one.execute("UPDATE edits SET at = 7").rowcount),
        ]
        assert began.wait(30)
        await PauseLog(state, "ads").pause(Names(["a"], [], []))
        assert (len(seen(state, PAUSES)), seen(state, EDITS)) == (1, [])
        paused.set()
        state.close()
        await asyncio.gather(*queued)

    asyncio.run(run())
    assert read_edits(location)["ads"].until == 7


def test_an_absent_state_is_not_taken_for_an_empty_one(location):
    for call in (read_edits, lambda location: State(location, must_exist=True)):
        with pytest.raises(InputError, match="not the state of a host"):
            call(location)
    with pytest.raises(HttpError), closing(open_reader(location)) as reader:
        pauses_since(reader, "ads")


def test_a_lazy_folder_reads_as_empty_until_its_first_change(tmp_path):
    with closing(State(tmp_path / "state", lazy=True)) as state:
        log = EditLog(state, "ads")
        assert (choices_of(state).defaults, log.unsettled(VersionTimes(), ["a"]), log.location) == ({}, ["a"], None)
        assert pauses_since(state.storage, "ads") == (0, Names([], [], []), None, {})

        async def change_two_partitions():
            await asyncio.gather(write(log, [Change("a", Edit())]), PauseLog(state, "ads").pause(Names(["a"], [], [])))

        asyncio.run(change_two_partitions())
        assert state.storage.is_made
        assert len(seen(state, PAUSES)) == len(seen(state, EDITS)) == 1


def test_texts_sort_by_their_bytes_and_large_values_come_back_whole(state):
    ids, page = ["", "\0", "\0\0", "\1", "\2", "B", "_", "a", "a\0", "a ", "é"], bytes(range(256)) * 2**15
    with state.transaction(EDITS) as database:
        rows = [("ads", 0, id, 0, page if id == "a" else b"", b"\0", b"") for id in ids[::-1]]
        database.executemany("INSERT INTO number_edits VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
    assert state.storage.read(EDITS, "SELECT * FROM number_edits ORDER BY name") == rows[::-1]


def test_the_choice_of_versions(state):
    for version, as_default in [("1", True), ("2", True), ("2", False), ("3", False)]:
        remember(state, "ads", version, as_default)
    with state.transaction(STATE) as database:
        choices.forget(database, "ads", "1")
    assert (sorted(choices_of(state).loaded), choices_of(state).defaults) == (
        [("ads", "2"), ("ads", "3")],
        {"ads": "2"},
    )


def test_pauses(state, reader):
    log = PauseLog(state, "ads")
    for names in (Names(["a", ODD], ["c"], []), Names(["a", "b"], [], ["d"])):
        asyncio.run(log.pause(names, lambda: ["advertiser_id"]))
    assert log.columns == {"campaign_id": False, "advertiser_id": True}
    asyncio.run(log.note_listed(["campaign_id"]))
    assert asyncio.run(log.resume(Names(["b", "c"], [], ["d"])))[0] == Names(["b"], [], ["d"])
    assert log.columns == {"campaign_id": True}
    assert log.paused_among(Names([ODD, "b"], ["c"], ["d"])) == Names([ODD], ["c"], [])
    assert sorted(pauses_since(reader, "ads").paused.item_ids) == ["a", ODD]
    assert read_pauses(state.storage, "ads", 1) == (Names(["a"], ["c"], []), dict(zip(Names._fields, [2, 1, 0])))
    assert not any(pauses_since(reader, "shop").paused)


def test_the_log_of_pauses_stays_short_and_one_who_is_behind_it_gets_them_all(state, reader, monkeypatch):
    for name, value in {"KEPT": 6, "KEPT_LARGE": 2, "LARGE_BYTES": 100}.items():
        monkeypatch.setattr(pause_log, name, value)
    log, other = PauseLog(state, "ads"), PauseLog(state, "shop")

    def change(action, *ids):
        asyncio.run(action(Names(list(ids), [], [])))

    def since(number):
        changes = pauses_since(reader, "ads", number)
        return changes.number, sorted(changes.paused.item_ids), changes.resumed and changes.resumed.item_ids

    for step in [(log.pause, "a", "b"), (log.resume, "a", "b"), (other.pause, "x"), (log.pause, "a")]:
        change(*step)
    assert [since(number) for number in (0, 1, 3, 4)] == [(4, ["a"], ["b"])] * 2 + [(4, ["a"], []), (4, [], [])]
    for id in "cde":
        change(log.pause, id)
    assert (since(0), since(1)) == ((7, list("acde"), None), (7, list("acde"), ["b"]))
    assert len(state.storage.read(PAUSES, "SELECT number FROM pause_log")) == 6
    for id in ("large" * 30, "f", "g"):
        change(log.pause, id)
    assert (since(7)[2], since(8)) == (None, (10, ["f", "g"], []))
    models.drop(state, "ads")
    assert since(10)[1:] == ([], None)


def test_edits(state, reader):
    log, ids, ahead = EditLog(state, "ads"), [str(number) for number in range(1200)], 2**60
    first, second = (Edit(deleted=Cell(None, at)) for at in (ahead, ahead + 1))
    asyncio.run(write(log, [Change(id, first) for id in ids], ahead))
    asyncio.run(write(log, [Change("7", second)]))
    with pytest.raises(HttpError, match="another replica's edit came between"):
        asyncio.run(log.edit([Change("8", second)], ahead + 2, last=ahead))
    expected = dict.fromkeys(ids, first) | {"7": second}
    assert log.edits_of([*ids, "absent"]) == read_edits(state.location)["ads"].edits == expected
    found = edits_since(reader, "ads", VersionTimes(), ahead, pytest.fail, pytest.fail)
    assert found == ([Change("7", second)], ahead + 1)
    assert edits_since(reader, "shop", VersionTimes(), 0, pytest.fail, pytest.fail) == ([], 0)
    assert sorted(log.unsettled(VersionTimes(), ["7", "folded"])) == sorted([*ids, "folded"])


def test_a_host_is_listed_from_its_check_in_and_keeps_a_model_from_being_dropped(state):
    change_every_file(state, "a")
    state.storage.check_in("one", 30, b"{}")
    assert [(one.id, one.live, one.status) for one in state.storage.roster().contacts] == [("one", True, b"{}")]
    with pytest.raises(InputError, match=r"hosts are using .*: one"):
        models.drop(state, "ads")
    state.storage.check_out("one")
    assert state.storage.roster().contacts == []


def test_experiments(state):
    results = store.ExperimentStore(state)
    for weight in (1, 2):  # a second period, in which the users' arms stay
        experiment = put_experiment(state, "e", Arm("a", weight), Arm("b", 0))
    assert experiments_of(state).of("ads") == [experiment]

    async def run():
        # The earliest exposure holds, in whatever order they come, and what is sent again counts once.
        for first, period, arm in [(0, 1, 1), (0, 1, 1), (2, 0, 0), (4, 1, 1), (2, 0, 0)]:
            users = [(experiment.id, user_key(experiment.salt, user), period, arm, 0.0) for user in "uv"]
            batch = SimpleNamespace(
                sender=2**62, first=first, users=users, counts=[(experiment.id, 0, "requests", 0, 2)]
            )
            await state.commit(EXPERIMENTS, lambda database, batch=batch: results._add_exposures(batch, database))
        outcomes = [Outcome("u", "views", 1), Outcome("u", "clicks", 2, id=1), Outcome("v", "clicks", 3)]
        assert [await results.record(experiment, outcomes) for _ in range(2)] == [Receipt(3, 0), Receipt(2, 1)]
        return await results.analyse(experiment)

    found = asyncio.run(run())
    assert [(arm.users, arm.requests) for arm in found.arms] == [(2, 6), (0, 0)]
    assert [(metric.name, metric.arms[0].mean) for metric in found.metrics] == [("clicks", 4), ("views", 1)]


def test_moving_and_dropping_a_model(state, reader):
    put_experiment(state, "e", Arm("a", 1), Arm("b", 1))
    change_every_file(state, "a")
    remember(state, "shop", "b", as_default=True)
    asyncio.run(PauseLog(state, "shop").pause(Names(["a", "b"], [], [])))
    models.move(state, "ads", "shop")
    models.check_served(state, ["shop"])
    assert (choices_of(state).defaults, sorted(choices_of(state).loaded)) == (
        {"shop": "b"},
        [("shop", "a"), ("shop", "b")],
    )
    assert sorted(pauses_since(reader, "shop").paused.item_ids) == ["a", "b"]
    assert list(read_edits(state.location)["shop"].edits) == ["a"]
    models.drop(state, "shop")
    assert (sorted(choices_of(state).loaded), choices_of(state).defaults, seen(state, PAUSES), seen(state, EDITS)) == (
        [],
        {},
        [],
        [],
    )
    assert [one.name for one in experiments_of(state).of("shop")] == ["e"]
