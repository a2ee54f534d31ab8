import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def small_suite(tmp_path):
    """Runs a suite in a process of its own, and gives its rows."""

    def run(name):
        command = [sys.executable, "-m", "benchmarks", name, "--small", "--json", tmp_path / "rows.json"]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads((tmp_path / "rows.json").read_text())["rows"]

    return run
