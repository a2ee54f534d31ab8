"""Lets the cards share the stages of Triton's compiler that do not depend on the card, which are the slowest."""

import dataclasses
import re
from tempfile import NamedTemporaryFile
from unittest.mock import patch

import triton
from triton._C.libtriton import ir, passes
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource

# Only FP8 and tensor descriptors read these, and a kernel that has either shares nothing.
BY_CARD = {"arch", "supported_fp8_dtypes", "deprecated_fp8_dot_operand_dtypes", "max_num_imprecise_acc_default"}


def share_stages():
    """Every card gets the same code until its loads are coalesced, and every 8.x until LLVM."""
    if not triton.__version__.startswith("3.6."):  # another release may order its passes otherwise
        return
    make_ir, make_ttir, make_ttgir, texts = ASTSource.make_ir, CUDABackend.make_ttir, CUDABackend.make_ttgir, {}

    def lower(source, target, options, functions, modules, context):
        def once(key, make):
            if key in texts:
                return _parse(re.sub(r'"cuda:\d+"', f'"cuda:{target.arch}"', texts[key]), context)
            module = make()
            if not re.search("f8E|tensordesc", text := str(module)):
                texts[key] = text
            return module

        def coalesce():
            module = make_ttir(make_ir(source, target, options, functions, modules, context), {}, options, target.arch)
            manager = ir.pass_manager(context)
            passes.ttir.add_convert_to_ttgpuir(manager, f"cuda:{target.arch}", options.num_warps, 32, options.num_ctas)
            passes.ttgpuir.add_coalesce(manager)
            manager.run(module, "coalesce")
            return module

        def optimise():
            module = once(kernel, coalesce)
            with patch.object(passes.ttir, "add_convert_to_ttgpuir"), patch.object(passes.ttgpuir, "add_coalesce"):
                return make_ttgir(module, {}, options, target.arch)

        kernel = source.hash(), str([one for one in dataclasses.asdict(options).items() if one[0] not in BY_CARD])
        return once((kernel, target.arch // 10), optimise)

    ASTSource.make_ir = lower
    CUDABackend.make_ttir = CUDABackend.make_ttgir = staticmethod(lambda module, *_: module)


def _parse(text, context):
    with NamedTemporaryFile("w") as file:
        print(text, file=file, flush=True)
        module = ir.parse_mlir_module(file.name, context)
    module.context = context
    return module
