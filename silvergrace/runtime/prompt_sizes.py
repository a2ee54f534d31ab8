"""The few lengths to which a pretrained decoder's prompts are padded, and how many of each one pass may hold.

The model's own prompts take at most four lengths, which a host captures before it is ready, and a pass keeps within
about 4 GB. Once the graphs of longer `prompt_ids` number 16 or hold about 8 GB, other lengths run uncaptured.
"""

from silvergrace.kernels.runtime.backend import blocks, power_of_two
from silvergrace.layers.codec.requests import Codec
from silvergrace.layers.pipeline import Pipeline
from silvergrace.layers.pretrained.dense import Dense
from silvergrace.runtime.encoding.packed import PackedRequest

SHORT = 256  # tokens. The template's prompts up to this length share a pass, as padding costs less than another.
PASS_BYTES = 2**32
LONG_GRAPHS, LONG_BYTES = 16, 2**33  # for all prompts that are longer than the template's: a client chooses those


class PromptSizes:
    """Sizes passes for one model. A length counts the tokens after the fixed start."""

    def __init__(self, codec: Codec, pipeline: Pipeline, on_triton: bool) -> None:
        assert codec.prompt is not None
        assert pipeline.generator is not None
        template, widths, decoder = codec.prompt.template, pipeline.generator.widths, pipeline.generator.decoder
        self.before = pipeline.prompt_column + 1  # of a request's tokens, those that are not its prompt
        longest = template.most_tokens(len(widths)) - len(template.start)
        quarters = {min(_round_up(blocks(longest * part, 4), 64), _round_up(longest, 16)) for part in range(1, 5)}
        self.usual = sorted(quarters)  # those of the template's prompts

        outputs = {name: len(layer.weight) for name, layer in decoder.named_modules() if isinstance(layer, Dense)}
        kept = sum(count for name, count in outputs.items() if name.startswith("blocks") and "kv" in name)
        size = codec.prompt.lexicon.levels.size(1)
        table = decoder.vocabulary.embeddings
        self._token_bytes = (kept + 2 * max(outputs.values())) * (4 if table.is_cpu else table.itemsize)
        self._pair_bytes = 0 if on_triton else 12 * int(decoder.heads)  # the references store attention's scores
        self._widths, self._logit_bytes = widths, (12 if on_triton else 40) * size

    def padded(self, request: PackedRequest) -> int:
        """The length to which the request's prompt is padded, or 0 if it has none."""
        if (length := len(request.tokens) - self.before) < 1:
            return 0
        if length > self.usual[-1]:
            return _round_up(length, max(power_of_two(length) // 8, 64))
        return next(usual for usual in self.usual if usual >= length)

    def group(self, request: PackedRequest) -> int:
        """The longest prompt with which the request may share a pass, or 0 if it has none."""
        length = self.padded(request)
        return max([length, *(usual for usual in self.usual if length and usual <= SHORT)])

    def request_bytes(self, length: int, beam: int = 0) -> int:
        """About how much memory a request takes while its pass runs, with a beam of that width at least."""
        widths = [max(width, beam) for width in self._widths]
        tokens = length + sum(widths[:-1])
        return tokens * (self._token_bytes + length * self._pair_bytes) + self._logit_bytes * max(widths)

    def pass_size(self, length: int, waiting: int, beam: int = 0) -> int:
        """How many of the `waiting` requests go in the next pass. A graph's spare rows would cost as much as real."""
        most = _power_below(max(PASS_BYTES // self.request_bytes(length, beam), 1))
        return min(most, waiting if length <= SHORT else _power_below(waiting))

    def may_capture(self, new: tuple[int, int], held: list[tuple[int, int]]) -> bool:
        """Whether there is room for one more graph, which is never freed. Each is given by its size and its tokens."""
        longest = self.before + self.usual[-1]
        long = [size * self.request_bytes(tokens - self.before) for size, tokens in [*held, new] if tokens > longest]
        return new[1] <= longest or (len(long) <= LONG_GRAPHS and sum(long) <= LONG_BYTES)


def _round_up(size: int, step: int) -> int:
    return blocks(size, step) * step


def _power_below(size: int) -> int:
    return 1 << (size.bit_length() - 1)
