"""Faults of disks and processes, and states to try them on."""

import asyncio
import itertools
import os
import shutil
import signal
import sys
import traceback
import warnings
from contextlib import contextmanager

import psutil

from silvergrace.live.edits import Cell, Change, Edit
from silvergrace.live.pauses import Names
from silvergrace.serving.experiments import registry
from silvergrace.serving.experiments.schemas import Proposal
from silvergrace.serving.storage import choices
from silvergrace.serving.storage.edit_log import EditLog
from silvergrace.serving.storage.interface import EXPERIMENTS, STATE
from silvergrace.serving.storage.pause_log import PauseLog
from silvergrace.serving.storage.sqlite.snapshots import check, check_exists, read_upgraded

_WRITES = {"execute", "executescript", "commit", "backup", "close", "pwrite", "write", "fsync", "fdatasync"}
_WRITES |= {"mkdir", "rename", "replace", "unlink", "rmdir"}


@contextmanager
def full_disk(pid=None):
    """The process can write nothing past the first 2 kB of a file, its log included."""
    process = psutil.Process(pid)
    usual = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (2048, usual[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, usual)


def remember(state, name, version, as_default):
    with state.transaction(STATE) as database:
        choices.remember(database, name, version, as_default)


def choices_of(state):
    with state.storage.snapshot(STATE) as database:
        return choices.Choices.read(database)


def experiments_of(state):
    return registry.ExperimentRegistry(choices_of(state).experiments)


def put_experiment(state, name, *arms):
    experiment = experiments_of(state).prepare("ads", name, Proposal(list(arms)), state.storage.now())
    with state.transaction(STATE) as database:
        registry.save(database, experiment)
    return experiment


async def write(log, changes, at=None, numbers=None):
    """Stores an edit as the next, and by default dates it now."""
    last = await log.last_written()
    await log.edit(changes, at or max(log.storage.now(), last + 1), last, numbers)


def change_every_file(state, id, model="ads"):
    asyncio.run(PauseLog(state, model).pause(Names([id], [], [])))
    at = state.storage.now()
    asyncio.run(write(EditLog(state, model), [Change(id, Edit(deleted=Cell(None, at)))], at))
    remember(state, model, id, as_default=True)
    with state.transaction(EXPERIMENTS) as database:
        database.execute("INSERT INTO counts VALUES (1, 0, ?, 0, 1)", (model + id,))


def rows_of(folder):
    """The rows of every table but those that only count changes."""
    check_exists(folder)
    rows = {}
    tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT IN ('commits', 'pause_log', 'switches')"
    for file, version in check(folder).items():
        with read_upgraded(folder / file, version) as database:
            rows |= {table: set(database.execute(f"SELECT * FROM {table}")) for (table,) in database.execute(tables)}
    return rows


def bytes_of(folder):
    """The contents of each file but the -shm ones, which hold no data and which readers rebuild."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name[-4:] != "-shm"}


def is_killed(work, step):
    """Runs `work` in a fork, which gets SIGKILL before its `step`-th call that may write. False if it has fewer."""
    with warnings.catch_warnings(action="ignore"):  # of threads, which `work` does not meet
        pid = os.fork()
    if pid:
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return bool(status)
    steps = itertools.count()

    def watch(frame, event, function):
        reads = frame.f_code.co_filename.endswith("snapshots.py") or frame.f_code.co_name in ("read", "version_of")
        if event == "c_call" and function.__name__ in _WRITES and not reads and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.setprofile(watch)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def after_each_kill(original, folder, work):
    """Yields once for each step of `work`, with `folder` as a kill at that step leaves a copy of `original`."""
    for step in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(original, folder)
        if not is_killed(work, step):
            assert step > 10
            return
        yield step
