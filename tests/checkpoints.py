"""Tiny random models and tokenizers of `transformers`."""

import functools

import numpy as np
import pytest
import torch

from silvergrace.layers.codec.prompt import SidLexicon
from silvergrace.publish.pretrained.causal import keep_start, read_causal
from silvergrace.publish.pretrained.lexicon import choose_codes
from silvergrace.publish.pretrained.saved_model import SavedModel
from silvergrace.publish.pretrained.t5 import read_t5
from silvergrace.publish.pretrained.weights import Weights

_CAUSAL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_CAUSAL |= {"vocab_size": 150, "num_key_value_heads": 2, "max_position_embeddings": 256, "rms_norm_eps": 0.01}
_T5 = {"d_model": 32, "d_ff": 48, "d_kv": 12, "num_heads": 2, "num_layers": 1, "num_decoder_layers": 2}
_T5 |= {"vocab_size": 150, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 9}
_T5 |= {"decoder_start_token_id": 3}
SIZES = {"t5": _T5, "llama": _CAUSAL, "qwen2": _CAUSAL, "qwen3": _CAUSAL | {"head_dim": 12}}


def random_model(kind, **settings):
    """A model in which every weight counts: gains are not 1, biases not 0, and attention is far from even."""
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SIZES[kind] | settings)
    family = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = family.from_config(config).eval().requires_grad_(False)
        if kind == "t5" and settings.get("tie_word_embeddings") is False:  # which its constructor ignores
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
        for name, weight in model.named_parameters():
            weight.normal_(1.0 if "norm" in name else 0.0, 1.0 if "relative" in name else 0.2)
    return model


tiny_model = functools.cache(random_model)


def read_decoder(folder, levels, start=(), precision=None, fp8=False):
    """The decoder of a checkpoint, whose codes number the tokens of the `levels`, which are padded to one length."""
    saved = SavedModel(folder)
    weights = Weights(saved, precision, fp8)
    decoder = (read_t5 if saved.kind == "t5" else read_causal)(saved, weights)
    weights.check_all_read()
    most, each = max(map(len, levels)), []
    for tokens in levels:
        choose_codes(
            decoder.vocabulary,
            SidLexicon(None, torch.tensor(np.r_[tokens, 100 + np.arange(most)][:most]), torch.zeros(0)),
            [tokens],
        )
        each.append((decoder.vocabulary.tokens, decoder.vocabulary.code_of))
    decoder.vocabulary.tokens, decoder.vocabulary.code_of = map(torch.cat, zip(*each))
    if start and saved.kind != "t5":
        keep_start(decoder, start)
    return decoder


WORDS = [
    "<pad>",
    "</s>",
    "<s>",
    "<unk>",
    "<i>",
    "</i>",
    *["the", "user", "has", "seen", "these", ":", ",", "so", "what", "comes", "next", "?"],
]


def sid_names(count):
    """The tokens of three levels, in an order in which no id is an offset plus a code."""
    return sorted(f"<{level}_{code}>" for level in "abc" for code in range(count))


def tiny_tokenizer(added):
    """A tokenizer of `WORDS`, which puts a text between <s> and </s>."""
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 2), ("</s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    tokenizer.add_tokens(added)
    return tokenizer
