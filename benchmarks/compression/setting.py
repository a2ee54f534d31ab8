"""The `decoder` suite's workload, in which the generator can be exchanged."""

import functools

import torch

from benchmarks.decoder import BATCHES
from benchmarks.decoder.catalog import build_catalog
from benchmarks.decoder.inputs import Inputs, generator_of, inputs_of
from benchmarks.decoder.shapes import Shape
from benchmarks.timing import replayed_ms
from benchmarks.workloads.ads import Request, generate_ads, generate_requests
from silvergrace.config import RetrievalConfig
from silvergrace.layers.generative.decoder import Decoder
from silvergrace.layers.generative.packed_decoder import PackedDecoder
from silvergrace.machine.devices import choose_backend
from silvergrace.publish.index.generator import build_generator
from silvergrace.request.parsing import parse_request
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.runtime.encoding.requests import RequestEncoding
from silvergrace.runtime.executor import Executor


class Setting:
    """Generated ads, requests and a random decoder."""

    def __init__(self, shape: Shape, attributes: str, device: torch.device) -> None:
        self.shape, self.device, self.ads = shape, device, generate_ads(shape.ads, attributes, device)
        self.decoder = shape.random_decoder(shape.width, device).bfloat16()
        self.states = torch.randn(BATCHES * shape.batch, shape.states, shape.width, device=device).bfloat16()
        self._module, _, self._trie = build_catalog(self.ads, self.decoder, self.states, shape)
        self._encoding = RequestEncoding(self._module.codec)
        self.requests = generate_requests(self.ads, BATCHES * shape.batch, shape.states - 1, shape.beams[-1])

    def serving(self, decoder: Decoder | PackedDecoder, beams: tuple[int, ...], tree: bool = False) -> Executor:
        """An executor with this decoder. Those that it gave before must not be used again."""
        pipeline, states = self._module.pipeline, (self.shape.width, self.shape.states)
        config = RetrievalConfig(beams=beams, precision="bfloat16", tree=tree)
        pipeline.generator = build_generator(decoder, self._trie, pipeline.eligibility, None, config, states)
        return Executor(self._module, self.device, choose_backend("auto", self.device))

    def batches(self, requests: list[Request], size: int) -> list[list[PackedRequest]]:
        fields = {"mode": "generative", "rank": False}
        encoded = [self._encoding.encode(parse_request(one | fields)) for one in requests[: BATCHES * size]]
        return [encoded[first : first + size] for first in range(0, len(encoded), size)]


def decoding_ms(executor: Executor, batches: list[list[PackedRequest]], turns: int) -> float:
    """The time from the encoder's states and the eligible items to the last beam."""
    with executor.running():
        inputs: list[Inputs] = [inputs_of(executor, batch) for batch in batches]
        calls = [functools.partial(generator_of(executor).decode, *one) for one in inputs]
        return replayed_ms(calls, turns, executor.device)
