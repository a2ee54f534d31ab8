"""Every request that an arm answered is counted once, whatever fails on its way to the state."""

import asyncio
import contextlib
import os
import shutil
import time
from types import SimpleNamespace

import pytest

from silvergrace.request.parsing import parse_request
from silvergrace.serving import limits
from silvergrace.serving.experiments import journal
from silvergrace.serving.experiments.schemas import Arm
from silvergrace.serving.experiments.store import ExperimentStore
from silvergrace.serving.frontend.exposures import ExposureLog
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring import metrics
from silvergrace.serving.rpc.sockets import new_address
from silvergrace.serving.storage.interface import EXPERIMENTS
from silvergrace.serving.storage.state import State
from tests.serving.faults import full_disk, put_experiment


class FrontEnd(ExposureLog):
    def expose(self, experiment, users):
        """Returns how many were enrolled."""
        exposures = [self.enrol(experiment, parse_request({"user_id": user}), time.monotonic()) for user in users]
        for exposure in filter(None, exposures):
            self.count(exposure, delivered=False)
        self.save()
        return sum(map(bool, exposures))

    def die(self):
        self._sender.cancel()
        self._filling.close()
        self._sealed.close()
        self._channel.close()


@pytest.fixture(params=["folder"])
def parts(request, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FLUSH_SECONDS", 1000)
    monkeypatch.setattr(journal, "RECORDS_AT_ONCE", 2)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    location = tmp_path if request.param == "folder" else request.getfixturevalue("database_url")
    with contextlib.closing(State(location)) as state, asyncio.Runner() as runner:
        experiment, store = put_experiment(state, "test", Arm("a", 1), Arm("b", 1)), ExperimentStore(state)
        server = runner.run(store.listen(address := new_address()))

        def start():
            runner.run((front_end := FrontEnd(state.storage.local_folder)).connect(address))
            return front_end

        def counted():
            found = runner.run(store.analyse(experiment))
            return (
                sum(arm.users for arm in found.arms),
                sum(arm.requests for arm in found.arms),
                found.dropped_exposures,
            )

        yield SimpleNamespace(state=state, experiment=experiment, start=start, counted=counted, run=runner.run)
        server.close()


def test_nothing_is_lost_to_a_full_disk_and_nobody_is_enrolled_past_the_limit(parts, monkeypatch):
    monkeypatch.setattr(limits, "WAITING_EXPOSURES", 100)
    front_end, before = parts.start(), metrics.DROPPED._value.get()
    with full_disk():
        assert front_end.expose(parts.experiment, map(str, range(100))) == 100  # more than fit in their file
        parts.run(front_end._send())
        assert front_end.expose(parts.experiment, map(str, range(90, 190))) == 100
        parts.run(front_end._send())
        assert front_end.expose(parts.experiment, "abc") == 0
    monkeypatch.setattr(journal, "RECORDS_AT_ONCE", 64)
    parts.run(front_end.close())
    assert (parts.counted(), metrics.DROPPED._value.get() - before) == ((190, 200, 3), 3)
    assert not parts.state.storage.local_folder.exists()


@pytest.mark.parametrize("parts", ["folder", "database"], indirect=True)
@pytest.mark.parametrize("dies", [False, True])
def test_a_commit_that_is_never_confirmed_counts_once(parts, monkeypatch, dies):
    @contextlib.contextmanager
    def unconfirmed(partition, transaction=parts.state.transaction):
        with transaction(partition) as database:
            yield database
        raise HttpError(503, "lost")

    front_end = parts.start()
    front_end.expose(parts.experiment, "abcab")
    with monkeypatch.context() as patch:
        patch.setattr(parts.state, "transaction", unconfirmed)
        for user in "de":
            parts.run(front_end._send())
            front_end.expose(parts.experiment, user)
    assert parts.counted() == (2, 2, 0)
    if dies:
        front_end.die()
        front_end = parts.start()
    parts.run(front_end.close())
    assert parts.counted() == (5, 7, 0)
    assert not parts.state.storage.local_folder.exists()


def test_only_a_dead_front_ends_files_are_taken_and_a_torn_end_is_skipped(parts):
    first, second = parts.start(), parts.start()
    first.expose(parts.experiment, "abc")
    parts.run(second._send())
    assert parts.counted() == (0, 0, 0)
    first.die()
    (path,) = parts.state.storage.local_folder.iterdir()
    os.truncate(path, 5 * journal.RECORD.size + 7)
    (path.parent / "notes.exposures").write_text("not ours")
    parts.run(second.close())
    assert (parts.counted(), os.listdir(path.parent)) == ((3, 3, 0), ["notes.exposures"])


def test_a_cleaner_takes_nothing(parts):
    front_end = parts.start()
    for users in ("ab", "cd", "ef"):
        front_end.expose(parts.experiment, users)
        shutil.rmtree(parts.state.storage.local_folder)
        parts.run(front_end._send())
    parts.run(front_end.close())
    assert parts.counted() == (6, 6, 0)


@pytest.mark.parametrize("clock", ["time", "monotonic"])
def test_an_exposure_keeps_its_time_when_the_clock_is_set_or_the_machine_restarts(parts, monkeypatch, clock):
    front_end, usual = parts.start(), getattr(time, clock)
    with monkeypatch.context() as patch:
        patch.setattr(time, clock, lambda: usual() + 10**6)
        front_end.expose(parts.experiment, "a")
    if clock == "monotonic":
        front_end.die()
        front_end = parts.start()
    parts.run(front_end.close())
    ((at,),) = parts.state.storage.read(EXPERIMENTS, "SELECT at FROM exposures")
    assert at / 10**6 == pytest.approx(time.time(), abs=1000)
