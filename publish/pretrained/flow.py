"""`publish --decoder`: checks the settings, reads the checkpoint, and numbers the catalog's tokens.

Such a decoder cannot be sharded, as a prompt needs every item's tokens. It goes a level at a time, so it cannot verify
in parallel, and it cannot be exported, as prompts have no fixed length.

FP8 has a scale for each row and each output. It leaves out the embeddings, the head and any layer whose sizes are not
multiples of 16.
"""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from silvergrace.catalog.columns import Items
from silvergrace.config import CompressionConfig, Config, DecoderConfig, PromptConfig
from silvergrace.errors import InputError
from silvergrace.indexing.sid_tokens import codes_of, token_ids
from silvergrace.kernels.transformer.prompt_attention import MAX_HEAD
from silvergrace.layers.codec.prompt import PromptEncoder, PromptTemplate, SidLexicon
from silvergrace.layers.pretrained.causal import CausalDecoder
from silvergrace.layers.pretrained.t5 import T5Decoder
from silvergrace.layers.retriever import Retriever
from silvergrace.machine.devices import require_on
from silvergrace.machine.memory import require_memory
from silvergrace.publish.pretrained.causal import head_width, keep_start, read_causal
from silvergrace.publish.pretrained.lexicon import build_lexicon, choose_codes
from silvergrace.publish.pretrained.saved_model import CLASSES, SavedModel
from silvergrace.publish.pretrained.t5 import read_t5
from silvergrace.publish.pretrained.template import build_template
from silvergrace.publish.pretrained.weights import Weights

log = logging.getLogger("silvergrace")


class PretrainedDecoder(NamedTuple):
    """A user's decoder, with all that outlasts one catalog."""

    decoder: CausalDecoder | T5Decoder
    template: PromptTemplate
    lexicon: SidLexicon
    prompt: PromptConfig  # from which the template was made
    report: dict[str, Any]  # its entry among the manifest's own parts


class Pretrained(NamedTuple):
    """A user's decoder, and one catalog under it."""

    model: PretrainedDecoder
    tokens: np.ndarray  # int32 [N, L], in the order of Items
    searchable: bool  # whether the items have vectors too

    def sids(self) -> Tensor:
        return codes_of(self.model.lexicon, self.tokens)

    def encoder(self, order: Tensor) -> PromptEncoder:
        """The codec's part, in which row r holds the item `order[r]`."""
        return PromptEncoder(self.model.template, self.model.lexicon, torch.from_numpy(self.tokens)[order])


def pretrained_of(module: Retriever, manifest: dict[str, Any], config: Config) -> PretrainedDecoder | None:
    """The user's decoder in a published model, which had that config."""
    prompt, generator = module.codec.prompt, module.pipeline.generator
    if prompt is None or generator is None:
        return None
    decoder = cast(CausalDecoder | T5Decoder, generator.decoder)
    return PretrainedDecoder(decoder, prompt.template, prompt.lexicon, config.prompt, manifest["own_parts"]["decoder"])


def check_settings(source: SavedModel | PretrainedDecoder | None, config: Config, shards: int) -> None:
    """Refuses what does not go with a user's decoder, or needs one, before any work."""
    if source is None:
        if config.prompt != PromptConfig():
            raise InputError("the config, section [prompt]: only your own decoder reads one. Give --decoder.")
        return
    if shards > 1:
        raise InputError("--shards does not go with your own decoder, whose prompts need every item. Leave it out.")
    if config.retrieval.tree:
        raise InputError("the config, retrieval.tree: your own decoder goes a level at a time. Leave it out.")
    compression = config.compression
    unchanged = dataclasses.replace(compression, weights=None, sparsity=None) == CompressionConfig()
    if compression.weights == "int4" or compression.prunes or not unchanged:
        raise InputError('the config, section [compression]: your own decoder takes weights = "fp8" and nothing else.')
    if compression.weights == "fp8" and config.retrieval.precision == "float32":
        raise InputError('the config, retrieval.precision: FP8 products give "bfloat16". Leave it out.')
    if config.decoder != DecoderConfig():
        log.warning("The section [decoder] is not used: it shapes the decoder that yours replaces.")
    if isinstance(source, PretrainedDecoder):
        kept = {
            "section [prompt]": config.prompt == source.prompt,
            "compression.weights": compression.weights in (None, source.report["weights"]),
            "retrieval.precision": config.retrieval.precision in (None, source.report["precision"]),
        }
        for key in (key for key, same in kept.items() if not same):
            raise InputError(f"the config, {key}: --from keeps your decoder as it was. To change this, add --decoder.")


def prepare_decoder(
    source: SavedModel | PretrainedDecoder, items: Items, config: Config, trained: bool, device: torch.device
) -> Pretrained:
    """Reads the decoder, unless an earlier model has it, and gives it codes for these items."""
    tokenizer = None
    if isinstance(source, SavedModel):
        tokenizer = source.tokenizer()
        lexicon = build_lexicon(tokenizer, source.config.vocab_size, items)
    else:
        lexicon = source.lexicon
    tokens = token_ids(lexicon, items)
    config.retrieval.beam_widths(tokens.shape[1])
    used = [np.flatnonzero(np.bincount(level)) for level in tokens.T]
    if isinstance(source, SavedModel):
        source = _read(source, build_template(source, tokenizer, config.prompt, used), lexicon, used, config, device)
    else:
        choose_codes(source.decoder.vocabulary, lexicon, used)
    return Pretrained(source, tokens, trained or items.embedding is not None)


def _read(
    saved: SavedModel,
    template: PromptTemplate,
    lexicon: SidLexicon,
    used: list[np.ndarray],
    config: Config,
    device: torch.device,
) -> PretrainedDecoder:
    if (head := head_width(saved)) > MAX_HEAD:
        raise saved.lacks("d_kv" if saved.kind == "t5" else "head_dim", head, f"A head has at most {MAX_HEAD}.")
    fp8 = config.compression.weights == "fp8"
    weights = Weights(saved, config.retrieval.precision, fp8)
    doing = f"The decoder {saved.name}, in {'FP8' if fp8 else weights.precision},"
    advice = 'Use a larger one, or set retrieval.precision = "bfloat16" or compression.weights = "fp8".'
    require_memory(weights.size(), doing, advice)
    require_on(device, weights.size(), doing, advice)
    decoder = read_t5(saved, weights) if saved.kind == "t5" else read_causal(saved, weights)
    weights.check_all_read()
    choose_codes(decoder.vocabulary, lexicon, used)
    if template.start and isinstance(decoder, CausalDecoder):
        keep_start(decoder, template.start)
    report = {
        "class": CLASSES[saved.kind][0],
        "precision": weights.precision,
        "weights": "fp8" if fp8 else "plain",
        "vocabulary": template.vocabulary,
        "longest_prompt": template.longest,
    }
    return PretrainedDecoder(decoder, template, lexicon, config.prompt, report)


def load_sharing(module: Retriever, load: Callable[[], nn.Module]) -> nn.Module:
    """Loads the file of `module`, which gives up the weights of a user's decoder and then has the file's."""
    generator = module.pipeline.generator
    held = {} if module.codec.prompt is None or generator is None else dict(generator.decoder.named_buffers())
    weights = {name: tensor for name, tensor in held.items() if tensor.is_floating_point()}
    for tensor in weights.values():
        tensor.data = tensor.new_empty(0)  # in place, as the module that was scripted has the same tensors
    loaded = load()
    saved = dict(loaded.named_buffers())
    for name, tensor in weights.items():
        tensor.data = saved[f"pipeline.generator.decoder.{name}"]
    return loaded
