"""Compiles the traced graph with AOTInductor."""

import json
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from torch._inductor import aot_compile
from torch._inductor.codecache import get_device_information
from torch._inductor.package import package_aoti
from torch.export import ExportedProgram
from torch.fx import Graph


def _keep_torch_kernels(graph: Graph) -> None:
    """Keeps from the compiler what torch 2.11's fails on: a fused search, and a product with scalar scales."""
    for node in graph.nodes:
        if node.target in (torch.ops.aten.searchsorted.Tensor, torch.ops.aten._scaled_mm.default):
            node.meta["should_fallback"] = True


_GPU: dict[str, Any] = {
    "post_grad_custom_post_pass": _keep_torch_kernels,
    "comprehensive_padding": False,  # our kernels take rows to lie end to end
    "shape_padding": False,
    # Each kernel is run once to be tuned: by default on made-up tensors, whose indices lead out of bounds.
    "triton.autotune_at_compile_time": False,
}
_CPU: dict[str, Any] = {
    "cpp.simdlen": 1,  # its hand-vectorised gathers take many times as long to build
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.precompile_headers": False,  # each is read once
}


def compile_package(program: ExportedProgram, package: Path, device: torch.device) -> None:
    # Not beside the package, as the compiler's command lines break at a space in a path.
    with tempfile.TemporaryDirectory(prefix="silvergrace-") as folder, _quiet():
        settings: dict[str, Any] = {"aot_inductor.package": True, "aot_inductor.output_path": folder}
        settings |= _GPU if device.type == "cuda" else _CPU
        files = cast(list[Any], aot_compile(program.module(), program.example_inputs[0], options=settings))
        if device.type == "cpu":  # the code is for this CPU all the same, and the loader warns of any other
            for file in Path(folder).glob("*_metadata.json"):
                file.write_text(json.dumps(json.loads(file.read_text()) | get_device_information("cpu")))
        package_aoti(str(package), files)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides the compiler's warnings, which are about its own calls and tuning."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(earlier)
