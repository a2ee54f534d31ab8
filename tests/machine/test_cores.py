"""How many threads a request and a publish take."""

import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import silvergrace
import silvergrace.publish
from silvergrace.kernels.runtime.numba_threads import team_for, threads_at_most
from silvergrace.layers.pipeline import Pipeline
from silvergrace.machine import cores
from silvergrace.serving.supervisor import process as supervisor
from tests.released.models import artifact_path, vector_items


@pytest.fixture(autouse=True)
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


class Machine:
    """Cores that a scheduler shares evenly among all threads."""

    def __init__(self, monkeypatch, count, limit):
        self.usage = cores.Usage(0.0, count, 0.0)
        monkeypatch.setattr(cores, "cpu_count", lambda: limit)
        monkeypatch.setattr(cores, "read_usage", lambda: self.usage)
        monkeypatch.setattr(cores, "time", SimpleNamespace(monotonic=lambda: self.usage.clock))

    def run_for_a_second(self, ours, theirs):
        clock, count, by_others = self.usage
        self.usage = cores.Usage(clock + 1, count, by_others + theirs * min(count / (ours + theirs), 1))


@pytest.mark.parametrize(("count", "busy"), [(2, 1), (2, 2), (2, 8), (16, 0), (16, 2), (16, 8), (16, 16), (16, 64)])
def test_threads_give_way_at_once_and_come_back(monkeypatch, count, busy):
    monkeypatch.setattr(torch, "get_num_threads", lambda: count)
    machine, free, counts = Machine(monkeypatch, count, count), cores.FreeCores(), [count]
    for theirs in [busy] * 5 + [0] * 5:
        machine.run_for_a_second(counts[-1], theirs)
        counts.append(free.count())
    assert max(counts[1:6]) == counts[5] == max(count - busy, 1)
    assert counts[-1] == count


def test_the_work_of_others_is_counted_and_our_own_is_not(monkeypatch):
    spin = "import time\nwhile time.process_time() < 0.5: pass"
    before = cores.read_usage()
    subprocess.run([sys.executable, "-c", spin], check=True)
    assert cores.read_usage().by_others - before.by_others > 0.25
    assert before.cores == len(os.sched_getaffinity(0))
    monkeypatch.setattr(cores.time, "process_time", lambda: 10**12)
    assert cores.read_usage().by_others < 0


@pytest.mark.parametrize(("limit", "busy", "threads"), [(8, 0, 4), (2, 0, 2), (8, 16, 1)])
def test_a_request_takes_the_least_of_torchs_number_the_limit_and_the_free_cores(monkeypatch, limit, busy, threads):
    machine, seen, forward = Machine(monkeypatch, 8, limit), [], Pipeline.forward
    model = silvergrace.load(artifact_path(1), "cpu", "torch")
    monkeypatch.setattr(Pipeline, "forward", lambda *given: seen.append(torch.get_num_threads()) or forward(*given))
    machine.run_for_a_second(1, busy)
    model.retrieve([{"k": 3}])
    assert (seen, torch.get_num_threads()) == ([threads], 4)


def test_a_publish_keeps_to_the_limit(monkeypatch, tmp_path):
    import faiss

    seen, train = set(), faiss.Kmeans.train

    def note_threads(*given, **named):
        blas = (pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
        seen.add((torch.get_num_threads(), faiss.omp_get_max_threads(), max(blas)))
        return train(*given, **named)

    monkeypatch.setattr(cores, "cpu_count", lambda: 1)
    monkeypatch.setattr(faiss.Kmeans, "train", note_threads)
    with threadpool_limits(4):
        silvergrace.publish.build(vector_items(), config={"index": {"lists": 2}}, out=tmp_path / "a.pt", device="cpu")
        assert (seen, torch.get_num_threads()) == ({(1, 1, 1)}, 4)


@pytest.mark.parametrize(("limit", "front_ends"), [(1, 1), (2, 1), (16, 13), (96, 16)])
def test_the_host_starts_front_ends_for_the_limit(monkeypatch, limit, front_ends):
    monkeypatch.setattr(supervisor, "cpu_count", lambda: limit)
    assert supervisor._count_front_ends() == front_ends


def test_a_limit_binds_matrix_products_and_the_twins_and_no_other_thread():
    def numbers():
        lines = torch.__config__.parallel_info().splitlines()
        return {team_for(10**9)[1], *(int(line.split()[-1]) for line in lines if "get_max_threads" in line)}

    other = []
    with threads_at_most(2):
        assert numbers() == {2}
        (thread := threading.Thread(target=lambda: other.append(torch.get_num_threads()))).start()
        thread.join()
    assert (numbers(), other) == ({4}, [4])
