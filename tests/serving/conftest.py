import os
import shutil
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest

import silvergrace
from silvergrace.publish import build
from tests.released import models as released
from tests.serving.hosts import ROOT, SYSTEM_ALLOCATOR, serving


@pytest.fixture
def in_memory():
    """A folder in which fsync does not wait. A killed process leaves the same files there as on a disk."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Two versions that share no id. One of the second's is too long for a slot."""
    first, second = ROOT / "tests/released/format-1.pt", tmp_path_factory.mktemp("serving") / "second.pt"
    items = released.items()
    ids = pa.array([f'né"w-{index}' + "x" * 70 * (index == 0) for index in range(len(items))])
    build(items.set_column(0, "item_id", ids), from_model=first, out=second, device="cpu")
    return {"9": first, "10": second}


@pytest.fixture(scope="session")
def models(files):
    return {version: silvergrace.load(file, "cpu") for version, file in files.items()}


@pytest.fixture(scope="session")
def make_store(files, tmp_path_factory):
    def make_store():
        store = tmp_path_factory.mktemp("store")
        (store / "ads").mkdir()
        for version, file in files.items():
            shutil.copy(file, store / "ads" / f"{version}.pt")
        return store

    return make_store


@pytest.fixture(scope="session")
def store(make_store):
    return make_store()


@pytest.fixture(scope="session")
def shared_host(store):
    with serving(store, front_ends=2, **SYSTEM_ALLOCATOR) as host:  # as a test watches its memory
        yield host


@pytest.fixture
def host(shared_host):
    """The shared host, with both versions loaded and 9 as the default."""
    assert shared_host.manage("POST", "/models?url=ads/10.pt").status == 200
    assert shared_host.promote(9).status == 200
    return shared_host
