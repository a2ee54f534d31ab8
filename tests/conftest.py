import gc
import os
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before any kernel is defined
    if find_spec("triton"):
        from tests.triton_interpreter import hasten

        hasten()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

STARTUP = Path(__file__).with_name("startup")
runpy.run_path(STARTUP / "sitecustomize.py")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))

pytest_plugins = ["tests.published", "tests.postgres"]


def pytest_configure():
    """Spares work that hundreds of tests would repeat, and on which no result depends."""
    from silvergrace.publish.compare import arms
    from tests import repeats

    arms._WARM_UP, arms._TIMED = 1, 10  # the requests that a comparison only times
    repeats.read_each_class_once()
    if not GPU:  # or the file is loaded onto the card
        repeats.compile_each_kind_of_file_once()


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks all that was imported


def pytest_sessionfinish():
    gc.collect()
    gc.freeze()  # or pytest walks what is left five more times


def pytest_collection_modifyitems(items):
    # Left to the end, a long file would keep one worker busy alone. The first has a numba cache of its own, which
    # spares the workers compiling the same functions at once, and the next two fill the cache for the hosts.
    first, tests = ["test_installs.py", "artifact", "cli", "serving"], Path(__file__).parent
    places = {tests / name: place for place, name in enumerate(first)}
    items.sort(key=lambda item: min(places.get(path, len(first)) for path in (item.path, *item.path.parents)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def device():
    """Where kernels run: a GPU, or else the CPU through Triton's interpreter."""
    return torch.device("cuda" if GPU else "cpu")


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets that docs/contributing.md describes."""
    folder = os.environ.get("SILVERGRACE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SILVERGRACE_DATA names no folder")
    return Path(folder)
