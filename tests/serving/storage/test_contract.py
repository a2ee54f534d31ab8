"""What every implementation of `Storage` must do. To add one, give `location` a parameter for it."""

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
from silvergrace.serving.experiments.registry import ExperimentRegistry
from silvergrace.serving.experiments.schemas import Arm, Outcome, Proposal, Receipt
from silvergrace.serving.limits import HttpError
from silvergrace.serving.storage import models
from silvergrace.serving.storage.edit_log import EditLog, edits_since, read_edits, read_pauses
from silvergrace.serving.storage.interface import EDITS, EXPERIMENTS, PARTITIONS, PAUSES, STATE
from silvergrace.serving.storage.state import State, open_reader
from tests.serving.faults import change_every_file, is_killed

ODD = "é'\"?%s; --"
ROWS = {  # a table of each partition, and a row for it
    STATE: ("loaded", ("ads", ODD)),
    PAUSES: ("pauses", ("ads", "item_ids", ODD, 1)),
    EDITS: ("edits", ("ads", ODD, 2**62, None, "{}")),
    EXPERIMENTS: ("outcomes", (1, 2**63 - 1, 0.1 + 0.2)),
}


@pytest.fixture(params=["sqlite"])
def location(request, tmp_path):
    """A place where no state has been made."""
    return {"sqlite": tmp_path / "state"}[request.param]


@pytest.fixture
def state(location):
    with closing(State(location)) as state:
        yield state


def insert(database, partition):
    table, row = ROWS[partition]
    database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)


def select(partition):
    return f"SELECT * FROM {ROWS[partition][0]}"


def seen(state, partition):
    """The table's rows, on which every way of reading agrees."""
    rows, reader = state.storage.read(partition, select(partition)), open_reader(state.location)
    for snapshot in (state.storage.snapshot, reader.snapshot, reader.checked_snapshot):
        with snapshot(partition) as database:
            assert list(database.execute(select(partition))) == rows
    return rows


@pytest.mark.parametrize("partition", PARTITIONS)
def test_a_change_is_seen_once_its_block_ends_but_not_by_an_earlier_snapshot(state, partition):
    with open_reader(state.location).snapshot(partition) as earlier:
        with state.transaction(partition) as database:
            insert(database, partition)
            assert database.execute(select(partition)).fetchall() == [ROWS[partition][1]]
            assert seen(state, partition) == []
        assert seen(state, partition) == [ROWS[partition][1]]
        assert earlier.execute(select(partition)).fetchall() == []
    state.storage.verify()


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
            database.execute("INSERT INTO outcomes VALUES (1, ?, 0)", (count,))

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
        await EditLog(state, "ads").pause(Names(["a"], [], []))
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
    with pytest.raises(HttpError):
        read_pauses(open_reader(location), "ads")


def test_a_lazy_state_reads_as_empty_until_its_first_change(location):
    with closing(State(location, lazy=True)) as state:
        log = EditLog(state, "ads")
        assert (state.defaults(), log.paused_columns(), log.unsettled(VersionTimes(), ["a"])) == (
            {},
            {},
            ["a"],
        )
        assert (log.location, read_pauses(state.storage, "ads")[0]) == (None, Names([], [], []))

        async def change_two_partitions():
            edit = log.edit([Change("a", Edit())], log.next_time(0))
            await asyncio.gather(edit, log.pause(Names(["a"], [], [])))

        asyncio.run(change_two_partitions())
        assert state.storage.is_made
        assert len(seen(state, PAUSES)) == len(seen(state, EDITS)) == 1


def test_the_choice_of_versions(state):
    for version, as_default in [("1", True), ("2", True), ("2", False), ("3", False)]:
        state.remember("ads", version, as_default)
    state.forget("ads", "1")
    assert (sorted(state.loaded()), state.defaults()) == ([("ads", "2"), ("ads", "3")], {"ads": "2"})


def test_pauses(state):
    log = EditLog(state, "ads")
    for names in (Names(["a", ODD], ["c"], []), Names(["a", "b"], [], ["d"])):
        asyncio.run(log.pause(names, listed=["advertiser_id"]))
    assert log.paused_columns() == {"campaign_id": False, "advertiser_id": True}
    asyncio.run(log.note_listed(["campaign_id"]))
    assert asyncio.run(log.resume(Names(["b", "c"], [], ["d"]))) == Names(["b"], [], ["d"])
    assert log.paused_columns() == {"campaign_id": True}
    assert log.paused_among(Names([ODD, "b"], ["c"], ["d"])) == Names([ODD], ["c"], [])
    assert sorted(read_pauses(open_reader(state.location), "ads")[0].item_ids) == ["a", ODD]
    some, counts = read_pauses(state.storage, "ads", 1)
    assert (list(map(len, some)), list(counts.values())) == ([1, 1, 0], [2, 1, 0])
    assert not any(read_pauses(open_reader(state.location), "shop")[0])


def test_edits(state):
    log, ids, ahead = EditLog(state, "ads"), [str(number) for number in range(1200)], 2**60
    first, second = (Edit(deleted=Cell(None, at)) for at in (ahead, ahead + 1))
    asyncio.run(log.edit([Change(id, first) for id in ids], ahead))
    asyncio.run(log.edit([Change("7", second)], log.next_time(0)))
    expected = dict.fromkeys(ids, first) | {"7": second}
    assert log.edits_of([*ids, "absent"]) == read_edits(state.location)["ads"].edits == expected
    assert edits_since(open_reader(state.location), "ads", VersionTimes(), ahead, pytest.fail) == (
        [Change("7", second)],
        ahead + 1,
    )
    assert edits_since(open_reader(state.location), "shop", VersionTimes(), 0, pytest.fail) == ([], 0)
    assert sorted(log.unsettled(VersionTimes(), ["7", "folded"])) == sorted([*ids, "folded"])


def test_experiments(state):
    registry, results = ExperimentRegistry(state), store.ExperimentStore(state)
    for weight in (1, 2):  # a second period, in which the users' arms stay
        experiment = registry.save(registry.prepare("ads", "e", Proposal([Arm("a", weight), Arm("b", 0)])))
    assert ExperimentRegistry(state).of("ads") == [experiment]

    async def run():
        for period, arm in [(1, 1), (0, 0), (1, 1)]:  # the earliest exposure holds, in whatever order they come
            users = [(experiment.id, user_key(experiment.salt, user), period, arm) for user in "uv"]
            batch = SimpleNamespace(users=users, counts=[(experiment.id, 0, "requests", 0, 2)])
            await state.commit(EXPERIMENTS, lambda database, batch=batch: store._add_exposures(batch, database))
        outcomes = [Outcome("u", "views", 1), Outcome("u", "clicks", 2, id=1), Outcome("v", "clicks", 3)]
        assert [await results.record(experiment, outcomes) for _ in range(2)] == [Receipt(3, 0), Receipt(2, 1)]
        return await results.analyse(experiment)

    found = asyncio.run(run())
    assert [(arm.users, arm.requests) for arm in found.arms] == [(2, 6), (0, 0)]
    assert [(metric.name, metric.arms[0].mean) for metric in found.metrics] == [("clicks", 4), ("views", 1)]


def test_moving_and_dropping_a_model(state):
    registry = ExperimentRegistry(state)
    registry.save(registry.prepare("ads", "e", Proposal([Arm("a", 1), Arm("b", 1)])))
    change_every_file(state, "a")
    state.remember("shop", "b", as_default=True)
    asyncio.run(EditLog(state, "shop").pause(Names(["a", "b"], [], [])))
    models.move(state, "ads", "shop")
    models.check_served(state, ["shop"])
    assert (state.defaults(), sorted(state.loaded())) == ({"shop": "b"}, [("shop", "a"), ("shop", "b")])
    assert sorted(read_pauses(open_reader(state.location), "shop")[0].item_ids) == ["a", "b"]
    assert list(read_edits(state.location)["shop"].edits) == ["a"]
    models.drop(state, "shop")
    assert (state.loaded(), state.defaults(), seen(state, PAUSES), seen(state, EDITS)) == ([], {}, [], [])
    assert [one.name for one in ExperimentRegistry(state).of("shop")] == ["e"]
