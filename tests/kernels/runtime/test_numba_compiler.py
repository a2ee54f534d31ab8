"""numba's cache, in a copy of the kernels that each test may spoil."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import sys, types
sys.modules["torch._meta_registrations"] = types.ModuleType("unused")  # a third of the import, and only for tracing
import torch
from silvergrace.kernels.select import top_k_numba
assert top_k_numba.top_k(torch.tensor([[1.0, 3.0, 2.0]]), torch.tensor([2]), 2)[1].tolist() == [[1, 2]]
print("cached" if top_k_numba._top_k.stats.cache_hits else "compiled")
"""


@pytest.fixture
def kernels(tmp_path):
    copy = tmp_path / "silvergrace" / "kernels"
    shutil.copytree(Path(__file__).parents[3] / "kernels", copy, ignore=shutil.ignore_patterns("__pycache__"))
    (copy.parent / "__init__.py").touch()
    return copy


def start(kernels):
    root = kernels.parents[1]
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"HOME": str(root / "home"), "XDG_CACHE_HOME": str(root / "home" / "cache")}
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.slow
def test_a_function_is_compiled_again_only_when_a_file_that_it_calls_changes(kernels):
    assert [start(kernels), start(kernels)] == ["compiled", "cached"]
    with (kernels / "runtime/numba_threads.py").open("a") as file:
        file.write("\n")
    assert start(kernels) == "compiled"


@pytest.mark.slow
@pytest.mark.parametrize(("has_home", "second"), [(True, "cached"), (False, "compiled")])
def test_a_read_only_install_works(kernels, has_home, second):
    """A file stands where each folder would be made, since permissions do not stop root."""
    for folder in list(kernels.glob("*/")):
        (folder / "__pycache__").touch()
    if not has_home:
        (kernels.parents[1] / "home").touch()
    assert [start(kernels), start(kernels)] == ["compiled", second]
