"""A host that has only torch: `python -I bare_host.py MODEL DEVICE`. JSON calls go in, and their results out."""

import json
import runpy
import sys
from pathlib import Path
from types import ModuleType

runpy.run_path(Path(__file__).parent / "startup/sitecustomize.py", run_name="sitecustomize")  # -I skips it
sys.modules.update(dict.fromkeys(["silvergrace", "triton", "numba", "pyarrow", "numpy", "faiss"]))  # imports now fail
if sys.argv[2] == "cpu":  # a third of torch's import, and only for tracing
    sys.modules["torch._meta_registrations"] = ModuleType("unused")

import torch  # noqa: E402


def recommend(module, device, arguments, options):
    if "tensor" in options:
        options["vector"] = torch.tensor(options.pop("tensor"), dtype=torch.float64, device=device)
    ids, scores = module.recommend(*arguments, **options)
    return {"ids": ids, "scores": scores.tolist()}


def forward(module, device, tensors):
    batch = tuple(torch.tensor(values, dtype=getattr(torch, dtype), device=device) for dtype, values in tensors)
    return [[str(tensor.dtype).removeprefix("torch."), tensor.tolist()] for tensor in module(batch)]


def main(path, device):
    torch.set_num_threads(1)
    module, results = torch.jit.load(path, map_location=device), []
    for name, *call in json.load(sys.stdin):
        try:
            results.append({"recommend": recommend, "forward": forward}[name](module, device, *call))
        except torch.jit.Error as error:
            results.append({"error": str(error).strip().splitlines()[-1]})
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
