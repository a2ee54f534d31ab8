"""Faults of model files that users of similar systems met."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import silvergrace
from silvergrace import InputError
from tests.artifact.damage import flip_a_bit_of_a_tensor, raise_the_format_version, truncate
from tests.bare import assert_recommends_as_load_does
from tests.worlds import PARTIAL, TINY, assert_all_alike, assert_promises, events_for, vector_catalog

# Stops at its first note after it has begun to write, so that the kill lands halfway on a machine of any speed.
PAUSING_PUBLISH = """
import logging, os, sys
import silvergrace

class Pause(logging.Handler):
    def emit(self, record):
        if len(os.listdir(os.path.dirname(sys.argv[2]))) > 1:
            print("halfway", flush=True)
            sys.stdin.read()

logging.getLogger("silvergrace").addHandler(Pause())
logging.getLogger("silvergrace").setLevel(logging.INFO)
silvergrace.publish.build(sys.argv[1], out=sys.argv[2], device="cpu")
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("publisher", "host"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_published_on_one_device_and_loaded_on_the_other(world, publish, publisher, host):
    path = publish(world.items, TINY | PARTIAL, publisher, events=events_for(world.items, 400), users=world.users)
    requests, eligible = world.requests(seed=1, count=30)
    responses = silvergrace.load(path, host).retrieve(requests)
    for case in zip(requests, responses, eligible):
        assert_promises(*case)
    assert_all_alike(responses, silvergrace.load(path, publisher).retrieve(requests))
    assert_recommends_as_load_does(path, host, requests)


@pytest.mark.parametrize(
    ("damage", "message"),
    [(truncate, "cut short|truncated"), (flip_a_bit_of_a_tensor, "damaged"), (raise_the_format_version, "999")],
)
def test_a_bad_file_is_refused_and_the_model_in_use_keeps_serving(world, world_file, tmp_path, damage, message):
    path = tmp_path / "model.pt"
    path.write_bytes(world_file.read_bytes())
    requests, _ = world.requests(seed=2, count=6)
    serving = silvergrace.load(path)
    before = serving.retrieve(requests)
    damage(path)
    with pytest.raises(InputError, match=rf"model\.pt.*({message})"):
        silvergrace.load(path)
    assert_all_alike(serving.retrieve(requests), before)


@pytest.mark.slow
def test_a_publish_killed_halfway_leaves_the_earlier_file(publish, tmp_path):
    out, items = publish(vector_catalog(np.eye(3))), tmp_path / "items.parquet"
    before = out.read_bytes()
    pq.write_table(vector_catalog(np.eye(4)), items)
    command, root = [sys.executable, "-c", PAUSING_PUBLISH, items, out], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "halfway\n"
        finally:
            process.kill()
            process.wait()
    assert process.returncode == -signal.SIGKILL
    assert out.read_bytes() == before
    silvergrace.publish.build(items, out=out)
    assert silvergrace.load(out).manifest["sizes"]["items"] == 4
