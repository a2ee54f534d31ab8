"""The dependencies at their lower bounds, and extras that were installed wrongly."""

import json
import os
import runpy
import subprocess
import sys
import tomllib
from importlib.util import find_spec

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

from silvergrace.publish.clustering import kmeans
from tests.serving.hosts import ROOT, serving

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NEEDS = {one.name: one.specifier for one in map(Requirement, PROJECT["dependencies"])}
LOWEST = {name: next(one.version for one in bounds if one.operator == ">=") for name, bounds in NEEDS.items()}
del LOWEST["torch"]  # too large to install again
WRITE_TABLES = """
from pathlib import Path
from silvergrace.publish.demo import generate_world, write_world
write_world(generate_world(users=200), Path())
"""


def test_the_bounds_leave_room_for_other_hosts():
    """KServe needs psutil below 6, and Triton Inference Server's Python back end NumPy below 2."""
    assert NEEDS["psutil"].contains("5.9.8")
    assert NEEDS["numpy"].contains("1.26.4")


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="some of these releases have no wheel for a later Python")
def test_the_lower_bounds_publish_compare_answer_and_serve(tmp_path):
    packages, pins = tmp_path / "packages", [f"{name}=={version}" for name, version in LOWEST.items()]
    pip = ["uv", "pip"] if find_spec("uv") else ["pip"]
    install = ["-m", *pip, "install", "--quiet", "--no-compile", "--only-binary", ":all:", "--target", packages, *pins]
    variables = {"PYTHONPATH": os.pathsep.join([str(packages), *sys.path]), "NUMBA_CACHE_DIR": str(tmp_path / "numba")}

    def python(*arguments, given=None, variables=variables):
        options = {"cwd": tmp_path, "env": os.environ | variables, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, *arguments], input=given, timeout=900, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    python(*install, variables={})
    (packages / "pandas.py").write_text("raise ImportError('the tests have one for a later NumPy')")
    found = python("-c", "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))", *LOWEST)
    assert list(map(Version, found.split())) == list(map(Version, LOWEST.values()))

    python("-c", WRITE_TABLES)
    tables = [word for name in ("items", "events", "users") for word in (f"--{name}", f"{name}.csv")]
    options = "--epochs", "1", "--holdout", "--out", "ads.pt"
    python("-m", "silvergrace", "publish", *tables, "--config", "config.toml", *options)
    python("-m", "silvergrace", "compare", "ads.pt", *tables[2:], "--device", "cpu", "--out", "report")
    assert "</svg>" in (tmp_path / "report" / "report.html").read_text()
    user = {"country": "US", "age": 31}
    request = {"history": ["ad-0001"], "user": user, "filter": "price < 20", "k": 5, "time": 1772366400}
    answer = json.loads(python("-m", "silvergrace", "query", "ads.pt", "--device", "cpu", given=json.dumps(request)))
    assert len(answer["ids"]) == 5
    with serving(tmp_path / "ads.pt", **variables) as host:
        assert host.predict(request).json["ids"] == answer["ids"]
        assert host.predict(b"not gzip", headers={"Content-Encoding": "gzip"}).status == 400
        assert host.change("pause", item_ids=answer["ids"][:1]).status == 200
        assert answer["ids"][0] not in host.infer([request])[0]["ids"]
        assert host.metric("user_attributes_total", known="true") >= 4


@pytest.mark.parametrize(
    ("release", "cuda", "cure"),
    [("2.13.0+cpu", None, "fbgemm-gpu-cpu==1.8.*"), ("2.11.0", "13.0", "fbgemm-gpu==1.6.*")],
)
def test_a_torchrec_that_does_not_fit_torch_is_told_its_cure(monkeypatch, tmp_path, release, cuda, cure):
    (tmp_path / "torchrec.py").write_text("raise OSError('libtorch_cuda.so: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torchrec", raising=False)
    monkeypatch.setattr(torch, "__version__", release)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(ImportError) as raised:
        runpy.run_path(ROOT / "silvergrace/torchrec.py")
    assert f"`pip install '{cure}'`" in str(raised.value)


def test_a_faiss_gpu_that_was_overwritten_is_told_its_cure(monkeypatch, tmp_path, caplog):
    import faiss

    (record := tmp_path / "faiss_gpu-1.15.1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: faiss-gpu\nVersion: 1.15.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delattr(faiss, "StandardGpuResources", raising=False)
    kmeans._has_faiss_gpu.__wrapped__()
    assert "--force-reinstall --no-deps faiss-gpu==1.15.1" in caplog.text
