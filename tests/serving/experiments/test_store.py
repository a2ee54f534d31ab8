"""Which outcomes count, whatever the order in which they and the exposures are stored, on either database."""

import asyncio
import threading
import time
from contextlib import closing

import pytest

from silvergrace.errors import InputError
from silvergrace.live.pauses import Names
from silvergrace.serving.experiments import store
from silvergrace.serving.experiments.assignment import user_key
from silvergrace.serving.experiments.schemas import Arm, Exposures, Outcome
from silvergrace.serving.storage.interface import EXPERIMENTS
from silvergrace.serving.storage.pause_log import PauseLog
from silvergrace.serving.storage.state import State
from tests.serving.faults import put_experiment

NOON = 1_772_366_400  # of 2026-03-01


class Trial:
    """An experiment that began at midnight, on a state whose clock is far from this machine's, and is now at noon."""

    def __init__(self, state):
        state.storage.now = lambda: (NOON - 43_200) * 10**6
        self.experiment = put_experiment(state, "e", Arm("a", 1), Arm("b", 0))
        self.state, self.store, self.noon = state, store.ExperimentStore(state), time.monotonic()
        state.storage.now = lambda: round((NOON + time.monotonic() - self.noon) * 10**6)

    def expose(self, user, after_noon):
        row = self.experiment.id, user_key(self.experiment.salt, user), 0, 0, self.noon + after_noon
        with self.state.transaction(EXPERIMENTS) as database:
            self.store._add_exposures(Exposures(0, time.monotonic_ns(), [row], []), database)

    def post(self, *outcomes):
        return asyncio.run(self.store.record(self.experiment, list(outcomes)))

    def counted(self):
        """Each metric's sum, and its early outcomes."""
        metrics = asyncio.run(self.store.analyse(self.experiment)).metrics
        return {one.name: (one.arms[0].mean * one.arms[0].users, one.early_outcomes) for one in metrics}


@pytest.fixture(params=["folder", "database"])
def trial(request, tmp_path):
    with closing(State(tmp_path if request.param == "folder" else request.getfixturevalue("database_url"))) as state:
        trial = Trial(state)
        trial.expose("other", -1000)  # as a mean needs two users
        yield trial


def test_an_outcome_counts_from_its_users_first_exposure_whenever_that_is_stored(trial):
    times = {1: NOON - 86_400, 2: NOON - 500, 4: NOON - 300, 8: NOON - 100, 16: None}
    trial.post(*(Outcome("u", "first", value, time=time) for value, time in times.items()))
    trial.expose("u", -200)
    trial.post(*(Outcome("u", "later", value, time=time) for value, time in times.items()))
    assert trial.counted() == {"first": (24, 3), "later": (24, 3)}
    for after_noon in (-400, -50):  # from replicas that were slower to write
        trial.expose("u", after_noon)
        assert trial.counted() == {"first": (28, 2), "later": (28, 2)}
    trial.post(*[Outcome("u", "many")] * 50, *(Outcome("u", "many", time=NOON - day * 86_400) for day in range(1, 9)))
    assert trial.state.storage.read(EXPERIMENTS, "SELECT count FROM outcomes WHERE metric = 3 ORDER BY at") == [
        (8,),
        (50,),
    ]


def test_an_outcome_keeps_the_period_of_its_time_however_late_it_comes(trial):
    trial.experiment = put_experiment(trial.state, "e", Arm("a", 0), Arm("b", 1))
    for _ in range(3):
        trial.post(Outcome("other", "clicks", 1, time=NOON - 500), Outcome("other", "clicks", 10))
    rows = trial.state.storage.read(EXPERIMENTS, "SELECT at, total FROM outcomes ORDER BY at")
    assert [(round(at / 10**8) * 100 - NOON, total) for at, total in rows] == [(-1000, 3), (0, 30)]


def test_an_outcome_without_a_time_is_dated_by_the_states_clock(trial):
    trial.post(Outcome("u", "clicks", 1), Outcome("v", "clicks", 2))
    trial.expose("u", -60)
    trial.expose("v", time.monotonic() - trial.noon + 60)
    assert trial.counted() == {"clicks": (1, 1)}


def test_times_as_people_write_them(trial):
    trial.expose("u", 0.9)
    after = [NOON + 0.95, NOON * 1000 + 950, str(NOON * 10**6 + 950_000), (NOON + 1) * 10**9, "2026-03-01T12:00:00.95Z"]
    around = [
        NOON,
        str(NOON),
        "2026-03-01 12:00:00",
        "2026-03-01T13:00:00+01:00",
        "2026-03-01",
        20260301,
        "1 March 2026",
    ]
    before = [
        NOON - 1,
        (NOON - 1) * 1000 + 999,
        "2026-03-01T12:00:00+01:00",
        "2026-03-01T00:00:00Z",
        "2026-02-28",
        0,
        -1e20,
    ]
    kinds = {"after": after, "around": around, "before": before}
    trial.post(*(Outcome("u", kind, time=time) for kind, times in kinds.items() for time in times))
    for bad in ("yesterday", "03/04/2026", 1e30):
        with pytest.raises(InputError, match=r"outcomes\[1\].time"):
            trial.post(Outcome("u", "after"), Outcome("u", "after", time=bad))
    assert trial.counted() == {"after": (len(after), 0), "around": (len(around), 0), "before": (0, len(before))}


def test_an_analysis_holds_up_no_change_and_those_that_wait_share_the_next(trial, monkeypatch):
    began, go, runs = threading.Event(), threading.Event(), []

    def slowly(*arguments, analyse=store.analyse):
        runs.append(began.set())
        assert go.wait(60)
        return analyse(*arguments)

    async def run():
        first = asyncio.create_task(trial.store.analyse(trial.experiment))
        await asyncio.to_thread(began.wait, 60)
        await PauseLog(trial.state, "ads").pause(Names(["a"], [], []))
        await trial.store.record(trial.experiment, [Outcome("other", "clicks")])
        later = [asyncio.create_task(trial.store.analyse(trial.experiment)) for _ in range(4)]
        await asyncio.sleep(0)
        later.pop().cancel()
        go.set()
        return [len(one.metrics) for one in await asyncio.gather(first, *later)]

    monkeypatch.setattr(store, "analyse", slowly)
    assert (asyncio.run(run()), len(runs)) == ([0, 1, 1, 1], 2)
