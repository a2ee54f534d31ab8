"""Talks to bare_host.py."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import torch

import silvergrace
from tests.random_rules import as_keys
from tests.worlds import assert_alike


@functools.lru_cache(1)
def loaded_bare(path, device):
    """For the tests of one file to share, as TorchScript takes seconds to optimise its first calls."""
    return torch.jit.load(path, device)


def run_bare(path, device, calls):
    command = [sys.executable, "-I", Path(__file__).with_name("bare_host.py"), path, str(device)]
    result = subprocess.run(command, input=json.dumps(calls), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def recommend_call(request, tensor=False):
    """With `tensor`, a vector is passed as one and not as a list."""
    user = as_keys(request.get("user", {}))
    arguments = [request.get("history", []), user, request["k"], request.get("mode", "hybrid"), float(request["time"])]
    options = {name: request[name] for name in ("filter", "exclude", "vector") if name in request}
    if tensor and "vector" in options:
        options["tensor"] = options.pop("vector")
    return ["recommend", arguments, options]


def assert_recommends_as_load_does(path, device, requests):
    expected = silvergrace.load(path, "cpu").retrieve([request | {"rank": True} for request in requests])
    calls = [recommend_call(request, tensor=turn % 2) for turn, request in enumerate(requests)]
    for found, response in zip(run_bare(path, device, calls), expected, strict=True):
        assert "error" not in found, found
        assert_alike(found, response.to_dict())
