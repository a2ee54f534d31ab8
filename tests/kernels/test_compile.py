"""Every Triton kernel compiles for each card, and fits its shared memory, with no GPU at hand."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

import silvergrace.publish
from tests.kernels.cards import CARDS

ROOT = Path(__file__).parents[2]
FLAT = "silvergrace.kernels.runtime.flat_launch "

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    pytest.importorskip("triton")
    tmp_path = tmp_path_factory.mktemp("compiled")
    ids = [str(item) for item in range(1500)]
    items = {
        "item_id": ids,
        "text": [f"a{item % 31} b{item % 37}" for item in range(1500)],
        "targeting": ["country = 'US' AND age > 20 OR DISTANCE(home, 5, 5) < 5", ""] * 750,
        "end": ["2030-01-01", None, None] * 500,
        "brand": ids,
    }
    events = {"user_id": ids[:20] * 10, "item_id": ids[:200], "position": range(200)}
    model, other = tmp_path / "model.pt", tmp_path / "other.pt"
    silvergrace.publish.build(
        pa.table(items), events=pa.table(events), config={"retrieval": {"tree": [32, 0]}}, epochs=1, out=model
    )
    config = {"retrieval": {"precision": "bfloat16", "matcher": "prefix", "tree": False}}
    config |= {"value": {"formula": "brand * relevance"}, "index": {"scanned": 100}}
    items["shop"] = [[5, 5]] * 1500  # points make other kernels of those that filter
    silvergrace.publish.build(pa.table(items), from_model=model, config=config, out=other)

    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    environment["TRITON_STORE_BINARY_ONLY"] = "1"  # or it prints each stage's code to a file
    # The bytes of shared memory are settled before ptxas, which refuses bad code without optimising it too.
    environment |= {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    command = [sys.executable, "-m", "tests.kernels.compile_for_cards", model, other]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("arch", CARDS)
def test_every_kernel_compiles_and_fits_the_card(launches, arch):
    written = {
        f"silvergrace.kernels.{source.parent.name}.{source.stem} {name}"
        for source in (ROOT / "kernels").rglob("*.py")
        for name in re.findall(r"(?<!def )\blaunch\(\s*(\w+)", source.read_text())
        if arch == 90 or source.stem != "fp8_fused"
    }
    launches = [one for one in launches if one["arch"] == arch]
    assert {one["kernel"] for one in launches if not one["kernel"].startswith(FLAT)} == written
    assert [one for one in launches if one["shared"] > CARDS[arch].shared_memory] == []
    assert max(one["shared"] for one in launches) > 0.9 * CARDS[arch].shared_memory
    assembled = {one["kernel"] for one in launches if one["assembled"]}
    assert assembled >= {one for one in written if arch in (80, 90) or re.search(r"\.(fp8|int4|\w+_attention)", one)}


def test_kernels_compile_as_an_export_launches_them(launches):
    flat = {one["kernel"].removeprefix(FLAT) for one in launches if one["kernel"].startswith(FLAT)}
    assert {"scan_kernel", "children_kernel", "norm_kernel"} <= {name.rpartition("_")[0] for name in flat}
