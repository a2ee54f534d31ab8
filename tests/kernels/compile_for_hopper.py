"""Compiles for sm_90, without a GPU, every kernel that the given artifacts launch. Prints each one's name.

It runs in a process of its own, as kernels defined for the interpreter cannot be compiled.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from silvergrace.artifact import read
from silvergrace.kernels import backend
from silvergrace.kernels.backend import running_on
from silvergrace.kernels.beam_step import Beams
from silvergrace.kernels.branches import Recorder, recording
from silvergrace.layers.batch import Batch, Stages
from silvergrace.layers.decoder import Decoder
from silvergrace.live.joined import join
from silvergrace.live.room import Room, Size
from silvergrace.publish.compression.packing import Format, pack
from silvergrace.publish.index.generator import build_beam_decoder


class Hopper:
    """As much of a driver as compiling needs."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_only(on_compiled):
    """From now on, launching a kernel compiles it and no more."""
    triton.runtime.driver.set_active(Hopper())
    run = triton.JITFunction.run

    def warm_up(kernel, *args, grid, warmup, **kwargs):
        on_compiled(kernel, run(kernel, *args, grid=grid, warmup=True, **kwargs))

    triton.JITFunction.run = warm_up


def report(kernel, compiled):
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= 227 * 1024
    print(kernel.fn.__module__, kernel.fn.__name__)


def decode(format):
    """Two steps of a compressed decoder."""
    decoder = Decoder([32, 32], 64, 64, 1, 1, 64).apply(lambda layer: [one.data.zero_() for one in layer.parameters()])
    formats = {path: format for path, layer in decoder.named_modules() if isinstance(layer, torch.nn.Linear)}
    decoder, given = build_beam_decoder(pack(decoder, formats), "").to("meta"), torch.zeros(1, 16, 64, device="meta")
    context, step = decoder.begin(given, given[:, 0, 0].long(), given[:, 0], 64)
    with running_on("triton"):
        for _ in range(2):
            step = decoder.advance(context, step, Beams(*[given[:, 0].long()] * 4))


if __name__ == "__main__":
    compile_only(report)
    for path in sys.argv[1:]:
        module = read(path)[1]
        one = module.tensors(module.codec([], {}, 1, "ann", 0.0, "", [], torch.ones(module.codec.width), True))
        batch = Batch(*(torch.cat([field] * 16).to("meta") for field in one))
        batch = batch._replace(filter=batch.filter.repeat(1, 256))
        learned = module.pipeline.generator is not None
        pipeline = module.pipeline.to("meta")
        with running_on("triton"):
            for one in (pipeline, join(pipeline, Room(Size(2048, 1), pipeline), [256] * 3)):
                with recording(Recorder()):
                    one(batch, Stages(k=128, decode=learned, search=True, rank=learned, cap=False))
    for format in (Format("fp8"), *(Format("int4", kept) for kept in (1, 2, 4))):
        decode(format)
    # The last model again, each kernel launched as an export does.
    backend.exporting, torch.library.wrap_triton = lambda: True, lambda kernel: kernel
    with running_on("triton"):
        pipeline(batch, Stages(k=128, decode=True, search=True, rank=True, cap=False))
