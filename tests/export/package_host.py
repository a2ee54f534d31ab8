"""A host that has only torch: `python -I package_host.py MODEL.pt2`. Batches of requests go in, as JSON."""

import io
import json
import runpy
import sys
import zipfile
from pathlib import Path

runpy.run_path(Path(__file__).parents[1] / "startup/sitecustomize.py", run_name="sitecustomize")  # -I skips it
sys.modules.update(dict.fromkeys(["silvergrace", "triton", "numba", "pyarrow", "faiss"]))  # imports now fail

import torch  # noqa: E402

SOURCES = ["", "ann", "generative", "both"]


def answer(model, codec, batch):
    try:
        rows, scores, sources = model(*codec.tensors([codec.encode(**request) for request in batch]))
    except torch.jit.Error as error:
        return str(error).strip().splitlines()[-1]
    return [
        {"ids": ids, "scores": scores[b, : len(ids)].tolist(), "sources": [SOURCES[s] for s in sources[b, : len(ids)]]}
        for b, ids in enumerate(codec.ids(rows))
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    model = torch._inductor.aoti_load_package(sys.argv[1])
    codec = torch.jit.load(io.BytesIO(zipfile.ZipFile(sys.argv[1]).read("model/host/codec.pt")))
    json.dump([answer(model, codec, batch) for batch in json.load(sys.stdin)], sys.stdout)
