"""Compiles the kernels for each card, without a GPU, and prints a line of JSON for each launch.

They are those that the given artifacts launch, and those that grow with a setting, at its greatest.
It runs in a process of its own, as kernels defined for the interpreter cannot be compiled.
"""

import itertools
import json
import sys
from contextlib import ExitStack
from unittest.mock import patch

import torch
import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend, get_ptx_version_from_options

from silvergrace.artifact import read
from silvergrace.config import MAX_CODES, MAX_LEVELS
from silvergrace.kernels.ann.cached_vectors import cached_vectors
from silvergrace.kernels.ann.list_choice import Probes, choose_lists, new_progress
from silvergrace.kernels.decode.beam_attention import beam_attention
from silvergrace.kernels.decode.beam_paths import extend_paths
from silvergrace.kernels.decode.beams import Leaves, Nodes
from silvergrace.kernels.decode.cross_attention import cross_attention
from silvergrace.kernels.decode.expand import expand
from silvergrace.kernels.decode.subtree import count_under, subtree
from silvergrace.kernels.quant.int8 import quantize
from silvergrace.kernels.quant.rms_norm import rms_norm
from silvergrace.kernels.runtime import backend
from silvergrace.kernels.runtime.backend import running_on
from silvergrace.kernels.runtime.branches import Recorder, recording
from silvergrace.kernels.select.counting import Counted
from silvergrace.kernels.select.top_k import top_k
from silvergrace.kernels.transformer.activation import activate
from silvergrace.kernels.transformer.code_logits import code_logits
from silvergrace.kernels.transformer.gained_norm import gained_norm
from silvergrace.kernels.transformer.path_attention import path_attention
from silvergrace.kernels.transformer.prompt_attention import MAX_HEAD, Memory, prompt_attention
from silvergrace.kernels.transformer.rotary import rotate
from silvergrace.kernels.transformer.scaled_rows import narrow_rows
from silvergrace.layers.codec.batch import Batch, Stages
from silvergrace.layers.generative.decoder import Decoder
from silvergrace.layers.generative.decoder_interface import Prompt
from silvergrace.limits import MAX_K, MAX_WIDTH
from silvergrace.live.fresh_buffers import Capacity, FreshBuffers
from silvergrace.live.joined_pipeline import join
from silvergrace.publish.compression.packing import Format, build_beam_decoder, pack, pack_linear
from tests.kernels.cards import CARDS
from tests.kernels.shared_stages import share_stages

MOST_BEAMS, MOST_LISTS, MOST_TREE_ITEMS = 16_384, 32_768, 1024


class Driver:
    """As much of a driver as compiling needs. Each card is a device of its own, as Triton keeps kernels by device."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


def lay_out_shared_memory(self, module, metadata, options, capability):
    """The first passes of `make_llir`, which settle the bytes."""
    manager = ir.pass_manager(module.context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.ttgpuir.add_allocate_warp_groups(manager)
    passes.convert.add_scf_to_cf(manager)
    version = get_ptx_version_from_options(options, capability)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, version)
    manager.run(module, "shared_memory")
    metadata.update(shared=module.get_int_attr("ttg.shared"), name="unfinished")
    return ""


def compiling(arch, whole):
    """Launching a kernel compiles it and no more. Unless `whole`, it stops before LLVM, the slow part."""
    run, stack = triton.JITFunction.run, ExitStack()

    def report(kernel, *args, grid, warmup, **kwargs):
        # Until LLVM, Triton makes the same code for every 8.x, so they share one. Only FP8 needs a later card.
        in_fp8 = any(getattr(one, "dtype", None) == torch.float8_e4m3fn for one in args)
        target = arch if whole or in_fp8 or arch // 10 != 8 else 80
        triton.runtime.driver.set_active(Driver(target))
        compiled = run(kernel, *args, grid=grid, warmup=True, **kwargs)
        assembled = target == arch and bool(compiled.asm["cubin"])
        facts = {"arch": arch, "shared": compiled.metadata.shared, "assembled": assembled}
        print(json.dumps(facts | {"kernel": f"{kernel.fn.__module__} {kernel.fn.__name__}", "given": str(kwargs)}))

    stack.enter_context(patch.object(triton.JITFunction, "run", report))
    stack.enter_context(patch.object(backend, "card_of", lambda device: CARDS[arch]))
    stack.enter_context(running_on("triton"))
    if not whole:
        stages = {"make_llir": lay_out_shared_memory, "make_ptx": lambda *_: "", "make_cubin": lambda *_: b""}
        stack.enter_context(patch.multiple(CUDABackend, **stages))
    return stack


def hollow(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def served(path):
    """A file's pipeline, that with upserts, and their arguments."""
    module = read(path)[1]
    one = module.tensors(module.codec([], {}, 1, "ann", 0.0, "", [], torch.ones(module.codec.width), True))
    batch = Batch(*(torch.cat([field] * 16).to("meta") for field in one))
    pipeline, stages = module.pipeline.to("meta"), Stages(k=128, decode=True, search=True, rank=True, cap=False)
    with running_on("triton"):
        joined = join(pipeline, FreshBuffers(Capacity(2048, 1), pipeline), [256] * 3)
    return pipeline, joined, (batch._replace(filter=batch.filter.repeat(1, 256)), stages)


def compressed(format):
    """A decoder with one width throughout, as each shape of product is compiled anew."""
    decoder = Decoder([64, 64], 64, 64, 1, 1, 64).apply(lambda layer: [one.data.zero_() for one in layer.parameters()])
    formats = {path: format for path, layer in decoder.named_modules() if isinstance(layer, torch.nn.Linear)}
    return build_beam_decoder(pack(decoder, formats), "").to("meta")


def decode(decoder):
    given = hollow(1, 16, 64)
    with running_on("torch"):
        state = decoder.prefill(Prompt(given, given[:, 0, 0].long(), given[:, 0]), 64)
    for _ in range(2):
        _, state = decoder.step(state, given[:, 0].long(), given[:, 0].long())


def attend():
    """Each tile that a head, a beam and a history can get. A head under 64 takes half of the least card at most."""
    shapes = [
        *itertools.product([torch.float32, torch.bfloat16], range(7, 14), [16, 64], [16, 32, 33, 64, 128, 1025]),
        *itertools.product([torch.bfloat16], [6, 7], [16, 64], [65, 129, 1025]),
        *itertools.product([torch.float32], [6], [16, 64], [33, 1025]),
    ]
    for dtype, bits, beams, states in shapes:
        queries, memory = hollow(beams, 1 << bits, dtype=dtype), hollow(1, states, 2 << bits, dtype=dtype)
        cross_attention(queries, memory, hollow(1, dtype=torch.int64), 1)


def fuse():
    """The products that only Hopper runs, of a size that gets them."""
    layer = pack_linear(torch.ones(256, 256), None, Format("fp8")).to("meta")
    x, residual = hollow(2**16, 256, dtype=torch.float8_e4m3fn), hollow(2**16, 256, dtype=torch.bfloat16)
    layer.add_to(residual, x)
    layer.bias = residual[0]
    layer.activated(x, 1.0)


def transform():
    """A pretrained decoder's kernels."""
    qkv, lengths = hollow(1, 16, 4, 16, dtype=torch.bfloat16), hollow(1, dtype=torch.int64)
    rows, memory = qkv.view(16, 64), Memory(qkv[:, :, 2:], lengths, None, lengths)
    path_attention([qkv, qkv], hollow(1, 16, 2, dtype=torch.int64), 2, memory, 1.0, hollow(2, 8))
    rotate(qkv, 2, hollow(1, 1, 16), hollow(2, 16), 1e-6)
    gained_norm(rows, rows, hollow(64), 1e-6, True)
    activate(rows, "silu", True, True)
    narrow_rows(rows)
    code_logits(rows, rows, lengths, lengths.int())


def transform_in_large_tiles():
    """Their greatest tiles, as a causal decoder launches them and as T5 does."""
    for dtype, (head, causal) in itertools.product([torch.float32, torch.bfloat16], [(128, True), (MAX_HEAD, False)]):
        qkv, lengths = hollow(1, 256, 3, head, dtype=dtype), hollow(1, dtype=torch.int64)
        memory = Memory(qkv[:, :, 1:], lengths, qkv.new_empty(9, 2, head) if causal else None, lengths)
        prompt_attention(qkv[:, :, :1], memory, 1.0, causal, None if causal else hollow(1, 9))
        code_logits(qkv.new_empty(256, 512), qkv.new_empty(9, 512), lengths, lengths.int())


def widest():
    """The other kernels whose blocks follow a setting, at the greatest that the config takes."""
    vectors, wanted, nodes = hollow(2, MAX_WIDTH), hollow(2).int(), hollow(2, MOST_BEAMS).int()
    cached_vectors(vectors.half(), hollow(2), wanted.long())
    paths = hollow(2, 2, MOST_BEAMS, MAX_LEVELS - 1).long()
    for rows in (vectors, vectors.bfloat16()):
        rms_norm(rows, 1e-6, 1.0, rows)
        beam_attention(rows.repeat(1, 3), rows.repeat(1, 3), paths[0], 1, 1.0)
        extend_paths(paths, nodes.long(), nodes.long(), rows, 0, 0, MOST_BEAMS)
    top_k(hollow(2, MOST_BEAMS * MAX_CODES // 16), wanted, 4 * MAX_K)
    starts, bitmap = hollow(MOST_LISTS + 1).int(), Counted(nodes, nodes.short(), nodes)
    probes = Probes(hollow(2, MOST_LISTS), starts, 8, wanted, 10**6, 32, 4)
    for first in (True, False):
        choose_lists(new_progress(starts, 10**6, 2), probes, first)
    codes = quantize(vectors)
    expand(codes, codes, bitmap, Leaves(nodes.float(), nodes, starts, starts, 8, 10**6), wanted, MAX_K)
    trie = Nodes(starts, starts, starts)
    subtree(nodes, count_under(nodes, trie, bitmap), trie, bitmap, [MOST_TREE_ITEMS] * 2, MOST_TREE_ITEMS)


def main(paths):
    share_stages()
    models = list(map(served, paths))
    decoders = [compressed(Format("fp8")), *(compressed(Format("int4", kept)) for kept in (1, 2, 4))]
    for arch in sorted(CARDS):  # 8.0 first, or the others would leave it unfinished kernels
        with compiling(arch, whole=arch in (min(CARDS), max(CARDS))), recording(Recorder()):
            for pipeline, joined, arguments in models:
                pipeline(*arguments)
                joined(*arguments)
        # What needs an instruction of a later card is here: FP8, bfloat16 and inline PTX.
        with compiling(arch, whole=True):
            for decoder in decoders:
                decode(decoder)
            transform()
            if arch == 90:
                fuse()
        with compiling(arch, whole=False):
            attend()
            widest()
            if arch in (86, 90):  # the least shared memory, and the most
                transform_in_large_tiles()
    # The last model again, each kernel launched as an export does.
    backend.exporting, torch.library.wrap_triton = lambda: True, lambda kernel: kernel
    with compiling(90, whole=True):
        pipeline(*arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
