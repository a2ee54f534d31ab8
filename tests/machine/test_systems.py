"""Other operating systems, a limit on the size of files, and what importing says."""

import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from tests.released.models import artifact_path, vector_items

COMMAND = "from silvergrace.cli import main; main()"
AS_SYSTEM = """
import platform, subprocess, sys
platform.system = lambda: {!r}
sys.modules.update(dict.fromkeys(["fcntl", "uvloop"] if platform.system() == "Windows" else []))
"""
IMPORT_ALL = """
import importlib, pkgutil, warnings
import sys, torch, silvergrace
sys.modules["triton_python_backend_utils"] = sys  # only Triton Inference Server has it
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for module in pkgutil.walk_packages(silvergrace.__path__, "silvergrace."):
        if module.name.split(".")[1] not in ("export", "torchrec"):  # these import others' code, which warns
            importlib.import_module(module.name)
print([str(one.message) for one in caught])
"""


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    "code", [COMMAND, "import silvergrace; silvergrace.load('model.pt')", "import silvergrace.publish"]
)
def test_windows_is_refused_before_anything_can_fail(code):
    done = python(AS_SYSTEM.format("Windows") + code, "demo")
    *before, last = done.stderr.splitlines()
    assert done.returncode
    assert last.endswith(": silvergrace does not run on Windows. Use WSL 2 or a Linux container.")
    assert code != COMMAND or before == []


def test_macos_gets_one_line():
    done = python(AS_SYSTEM.format("Darwin") + COMMAND, "--help")
    assert done.returncode == 0
    assert done.stderr.splitlines() == [
        "warning: silvergrace is supported only on Linux. If it fails on macOS, use a Linux container."
    ]


def test_the_host_refuses_macos(tmp_path):
    done = python(AS_SYSTEM.format("Darwin") + COMMAND, "serve", tmp_path / "model.pt")
    assert done.stderr.splitlines()[1:] == ["error: the HTTP host runs only on Linux. Use a Linux container."]


def test_importing_warns_of_nothing():
    """TorchScript's warnings are hidden by default up to torch 2.13, and shown from 2.14."""
    done = python(IMPORT_ALL)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_a_limit_on_the_size_of_files_gets_a_message_and_leaves_the_earlier_model(tmp_path):
    pq.write_table(vector_items(), items := tmp_path / "items.parquet")
    shutil.copy(artifact_path(1), out := tmp_path / "model.pt")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)); "
    done = python(limit + COMMAND, "publish", "--items", items, "--out", out, "--device", "cpu")
    assert done.returncode == 2, done.stderr
    assert "over the limit on a file's size. Raise it with `ulimit -f`" in done.stderr.splitlines()[-1]
    assert out.read_bytes() == artifact_path(1).read_bytes()
    assert sorted(tmp_path.iterdir()) == [items, out]
