"""Spares the tests' hosts what their libraries load and they never use, which is a fifth of each start.

A host that came to need any of it would fail. Those of the benchmarks and of test_installs.py start as a user's do.
"""

import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

runpy.run_path(Path(__file__).parents[2] / "startup/sitecustomize.py", run_name="sitecustomize")  # this file hides it

# aiohttp reads every authority's certificate twice as it is imported. Ranks trust only their own.
os.environ["SSL_CERT_FILE"] = os.devnull

WITHOUT_GPU = os.environ.get("TRITON_INTERPRET") == "1"
if WITHOUT_GPU and {"silvergrace.serving.rpc.child", "torch.distributed.run"} & set(sys.orig_argv):
    sys.modules |= {name: ModuleType(name) for name in ("torch._meta_registrations", "torch.export")}  # for tracing
    sys.modules |= dict.fromkeys(["triton", "scipy.linalg"])  # whose imports now fail
