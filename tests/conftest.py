import functools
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

    arms._WARM_UP, arms._TIMED = 1, 10  # the requests that a comparison only times
    _parse_each_method_once()


def _parse_each_method_once():
    """TorchScript reads and parses a method's source again for each layer of each publish."""
    parse = functools.cache(torch.jit._recursive.get_jit_def)
    torch.jit._recursive.get_jit_def = lambda method, *names, **options: parse(
        getattr(method, "__func__", method), *names, **options
    )


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks all that was imported


def pytest_sessionfinish():
    gc.collect()
    gc.freeze()  # or pytest walks what is left five more times


def pytest_collection_modifyitems(items):
    # Left to the end, this long file would keep one worker busy alone. At the start it also spares the workers
    # compiling the same numba functions at once, as it has a cache of its own.
    items.sort(key=lambda item: item.path.name != "test_installs.py")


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
