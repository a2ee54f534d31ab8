"""`silvergrace export`: read, trace, compile, pack, try, and only then put in place."""

import io
import json
import logging
import os
import shutil
import zipfile
from pathlib import Path
from typing import Any, cast

import torch
from torch._inductor import aoti_load_package
from torch.utils import cpp_extension

from silvergrace.artifact import read
from silvergrace.artifact.archive import seal
from silvergrace.artifact.scratch import partial_file, writing
from silvergrace.config import DEFAULT_BEAM
from silvergrace.errors import InputError
from silvergrace.export.codec import PackageCodec
from silvergrace.export.compiler import compile_package
from silvergrace.export.graph import most_requests, simplify, trace
from silvergrace.export.trial import sample_requests, try_package
from silvergrace.kernels.runtime.backend import Backend, has_tensor_cores, running_on
from silvergrace.layers.codec.batch import Batch, Stages
from silvergrace.layers.generative.projection import Fp8Projection
from silvergrace.layers.retriever import Retriever
from silvergrace.machine.devices import choose_device, triton_lacks
from silvergrace.machine.durable import put_in_place
from silvergrace.machine.progress import stage
from silvergrace.machine.torchscript import quiet_torchscript

ROOT, CODEC = "model", "host/codec.pt"  # not under extra/, where torch's loader reads every file as text
_EXAMPLE_REQUESTS = 16  # the size for which the compiler tunes its own kernels

log = logging.getLogger("silvergrace")


def export(model: Path, out: Path, k: int, mode: str, cap: bool, device: str | torch.device | None) -> dict[str, Any]:
    """Compiles a model into a package, and returns its manifest. A file at `out` changes only on success."""
    target = choose_device(device)
    _check_out(model, out)
    _check_tools(target)
    manifest, module = read(model)
    retriever = cast(Retriever, module)
    stages = _stages(retriever, k, mode, cap)
    _check_fp8(retriever, stages, target)
    pipeline = simplify(retriever.pipeline, stages).to(target)
    codec = PackageCodec(retriever.codec, stages, most_requests(target), target.type, _sure_beam(manifest))
    manifest["export"] = {
        "device": target.type,
        "hardware": _hardware(target),
        "torch_version": str(torch.__version__),
        "k": k,
        "modes": manifest["modes"] if mode == "hybrid" else [mode],
        "cap": cap,
        "most_requests": codec.most_requests,
    }
    manifest["forward"] = _with_fixed_widths(manifest["forward"], codec)
    backend: Backend = "torch" if target.type == "cpu" else "triton"
    selected = torch.cuda.device(target if target.type == "cuda" else -1)
    with selected, running_on(backend), torch.no_grad(), partial_file(out) as partial:
        requests = sample_requests(codec, codec.most_requests)
        partial.mkdir()
        package, example = partial / f"{ROOT}.pt2", Batch(*codec.tensors(requests[:_EXAMPLE_REQUESTS]))
        log.info("Compiling for %s. This takes a few minutes.", manifest["export"]["hardware"])
        with stage("compile", "Compiling"):
            compile_package(trace(pipeline, stages, example), package, target)
        with stage("write_and_verify", "Writing and checking the package"):
            _pack(package, codec, manifest)
            compiled = aoti_load_package(str(package))
            for batch in (requests[:1], requests):
                try_package(compiled, pipeline, stages, Batch(*codec.tensors(batch)))
        with writing(out):
            put_in_place(package, out)
    return manifest


def _stages(module: Retriever, k: int, mode: str, cap: bool) -> Stages:
    pipeline = module.pipeline
    if pipeline.own_encoder is not None or pipeline.own_ranker is not None:
        raise InputError(
            "this model holds your own encoder or ranker, in TorchScript, which torch.export cannot trace. "
            "Load it with silvergrace.load or torch.jit.load."
        )
    if module.codec.prompt is not None:
        raise InputError(
            "this model holds your own decoder, whose prompts have no fixed length to compile for. "
            "Load it with silvergrace.load or torch.jit.load."
        )
    if not 1 <= k <= module.codec.max_k:
        raise InputError(f"--k must be from 1 to {module.codec.max_k}, not {k}.")
    if mode not in ("hybrid", "ann", "generative"):
        raise InputError(f"--mode {mode!r} is not a mode. Use hybrid, ann or generative.")
    trained = pipeline.generator is not None
    if mode == "generative" and not trained:
        raise InputError("--mode generative: this model was published without events, so it has no decoder.")
    if cap and not module.codec.constraints.compiler.names:
        raise InputError("--cap: this catalog has no column to cap by. Leave the option out.")
    ranks = trained or pipeline.value is not None
    return Stages(k, trained and mode != "ann", mode != "generative", ranks, cap, candidates=True)


def _sure_beam(manifest: dict[str, Any]) -> int:
    """How many candidates the published beam reaches for certain. A matcher does not know of them."""
    retrieval = manifest["config"]["retrieval"]
    return min(retrieval["beams"] or [DEFAULT_BEAM]) if retrieval["matcher"] == "exact" else 0


def _with_fixed_widths(forward: dict[str, dict[str, str]], codec: PackageCodec) -> dict[str, dict[str, str]]:
    batch, found = dict(forward["batch"]), dict(forward["found"])
    for name, width in zip(("history", "features", "tokens"), codec.widths):
        batch[name] = batch[name].replace("*", str(width))
    batch["estimates"], found["scores"] = "int32 [B]: unused", found["scores"].partition(";")[0]
    found["rows"] = found["rows"].replace("greatest k", str(codec.k))
    return {"batch": batch, "found": found}


def _check_out(model: Path, out: Path) -> None:
    if out.suffix != ".pt2" or out.is_dir():
        raise InputError(f"--out {out}: torch loads a package only from a file named *.pt2, such as model.pt2.")
    if out.exists() and model.exists() and out.samefile(model):
        raise InputError(f"{out} is the model itself. Write the package to another file.")


def _check_tools(device: torch.device) -> None:
    if shutil.which(compiler := os.environ.get("CXX", "g++")) is None:
        raise InputError(f"export needs a C++ compiler, and there is no {compiler}. Install g++, or set CXX.")
    if device.type == "cuda" and (lack := triton_lacks(device)):
        raise InputError(f"export for a GPU needs {lack}, or export with --device cpu.")
    if device.type == "cuda" and cpp_extension.CUDA_HOME is None:
        raise InputError("export for a GPU needs the CUDA toolkit's headers. Install the toolkit, or set CUDA_HOME.")


def _check_fp8(module: Retriever, stages: Stages, device: torch.device) -> None:
    """Refuses FP8 on a card without it, as the compiler would put the casts into Triton kernels."""
    in_fp8 = stages.decode and any(isinstance(layer, Fp8Projection) for layer in module.modules())
    if in_fp8 and device.type == "cuda" and not has_tensor_cores("fp8", device):
        raise InputError(
            "this model's decoder is in FP8, and a package of it needs a card of compute capability 8.9 or later. "
            "Load it with silvergrace.load, export with --mode ann, or publish it without FP8."
        )


def _hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return f"a CPU with {torch.backends.cpu.get_cpu_capability()}"
    return "a GPU of compute capability {}.{}".format(*torch.cuda.get_device_capability(device))


def _pack(package: Path, codec: PackageCodec, manifest: dict[str, Any]) -> None:
    scripted = io.BytesIO()
    with quiet_torchscript():
        torch.jit.save(torch.jit.script(codec), scripted)
    with zipfile.ZipFile(package, "a") as archive:
        archive.writestr(f"{ROOT}/{CODEC}", scripted.getbuffer())
    seal(package, json.dumps(manifest, indent=1))
