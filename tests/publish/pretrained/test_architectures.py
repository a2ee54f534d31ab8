"""Checkpoints give the log-probabilities that `transformers` does, or are refused by name."""

import json

import numpy as np
import pytest
import torch

from silvergrace import InputError
from silvergrace.layers.generative.decoder_interface import Prompt
from silvergrace.publish.pretrained.reference import log_probs
from tests.checkpoints import random_model, read_decoder, tiny_model

transformers = pytest.importorskip("transformers")
files = pytest.importorskip("safetensors.torch")

LEVELS = [np.arange(20, 24), np.arange(30, 34), np.arange(22, 26)]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "T5 with ReLU": ("t5", {}),
    "T5 gated and untied": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "T5 with an odd number of buckets": ("t5", {"feed_forward_proj": "gelu", "relative_attention_num_buckets": 7}),
    "Llama 3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64, "rope_theta": 500.0}}),
    "Llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "num_key_value_heads": 4}),
    "Llama, linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0}, "tie_word_embeddings": True},
    ),
    "Llama, dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}}),
    "Qwen2 with YaRN": ("qwen2", {"rope_parameters": YARN, "num_key_value_heads": 1}),
    "Qwen3 with biases": ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
}


def error_of(decoder, folder):
    """The greatest difference from the log-probabilities of the saved model, on a prompt beyond T5's last bucket."""
    kind = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    family = transformers.AutoModelForSeq2SeqLM if kind else transformers.AutoModelForCausalLM
    prompt, codes = torch.arange(40)[None] * 37 % 150, torch.tensor([[0, 1, 3], [2, 0, 3], [3, 3, 1]])
    state, parents, last, found = decoder.prefill(Prompt(prompt, torch.tensor([40]), prompt), 9), [0], [0], []
    for level in codes.T.tolist():
        logits, state = decoder.step(state, torch.tensor([parents]), torch.tensor([last]))
        parents, last = [0, 1, 2] if found else [0, 0, 0], level
        found.append(logits.log_softmax(2)[0, parents, level])
    sids = np.stack([tokens[level] for tokens, level in zip(LEVELS, codes.T)], 1)
    expected = log_probs(family.from_pretrained(folder, dtype=torch.float32), prompt[0].tolist(), sids)
    return (torch.stack(found, 1) - expected).abs().max()


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {name: one.clone() for name, one in files.load_file(folder / "model.safetensors").items()}
    change(tensors)
    files.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def wrap(tensors):
    for name in list(tensors):
        tensors[f"_orig_mod.{name}"] = tensors.pop(name)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_sharded_checkpoint_gives_the_scores_of_transformers(tmp_path, variant):
    kind, settings = VARIANTS[variant]
    random_model(kind, **settings).save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    decoder = read_decoder(tmp_path, LEVELS)
    assert (decoder.vocabulary.head is None) == settings.get("tie_word_embeddings", kind == "t5")
    assert error_of(decoder, tmp_path) < 1e-4


def test_a_config_of_an_earlier_transformers_and_a_head_that_is_tied_only_in_name(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    scaling = {"type": "linear", "factor": 2.0}
    edit_config(tmp_path, rope_parameters=None, rope_theta=50.0, rope_scaling=scaling, tie_word_embeddings=True)
    assert error_of(read_decoder(tmp_path, LEVELS), tmp_path) < 1e-4


def test_bfloat16_weights_stay_so_and_lose_nothing_on_a_cpu_and_fp8_ones_lose_little(tmp_path):
    random_model("qwen2").bfloat16().save_pretrained(tmp_path)
    decoder, small = read_decoder(tmp_path, LEVELS), read_decoder(tmp_path, LEVELS, fp8=True)
    assert decoder.blocks[0].out.weight.dtype == torch.bfloat16
    assert error_of(decoder, tmp_path) < 1e-4
    assert small.blocks[0].out.weight.dtype == torch.float8_e4m3fn
    assert 1e-3 < error_of(small, tmp_path) < 0.4


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("llama", "model_type", "gpt2"),
        ("llama", "architectures", ["LlamaForSequenceClassification"]),
        ("llama", "auto_map", {"AutoModel": "mine.Model"}),
        ("llama", "quantization_config", {"quant_method": "awq"}),
        ("llama", "sliding_window", 4),
        ("llama", "hidden_act", "mish"),
        ("llama", "is_causal", False),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "hidden_size", "wide"),
        ("llama", "rope_parameters", {"rope_type": "default", "rope_theta": "1e4"}),
        ("llama", "rope_parameters", {"rope_type": "linear", "rope_theta": 1e4, "factor": 0.0}),
        ("llama", "rms_norm_eps", float("nan")),
        ("qwen3", "head_dim", -12),
        ("qwen3", "layer_types", ["full_attention", "sliding_attention"]),
        ("t5", "dense_act_fn", "mish"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(tmp_path, kind, key, value):
    tiny_model(kind).save_pretrained(tmp_path)
    edit_config(tmp_path, **{key: value})
    with pytest.raises(InputError, match=key):
        read_decoder(tmp_path, LEVELS)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: (at / "model.safetensors").rename(at / "pytorch_model.bin"), "pickle"),
        (lambda at: (at / "model.safetensors").write_bytes(b"version https://git-lfs"), "copy the model again"),
        (lambda at: (at / "config.json").write_text('{\n"a": 1\n"b": 2}'), "config.json, line 3: this is not JSON"),
        (lambda at: (at / "adapter_config.json").touch(), "merge_and_unload"),
        (lambda at: edit_config(at, vocab_size=160), r"embed_tokens.* \[150, 32\].* \[160, 32\]"),
        (lambda at: edit_config(at, num_hidden_layers=1), "layers.1.* is no part of llama"),
        (lambda at: edit_tensors(at, lambda all: all.pop("lm_head.weight")), "lm_head.weight' is missing"),
        (lambda at: edit_tensors(at, wrap), "_orig_mod.* is of a wrapped model"),
        (lambda at: edit_tensors(at, lambda all: all["model.norm.weight"][3].fill_(torch.nan)), "norm.* holds NaN"),
    ],
)
def test_a_checkpoint_that_is_not_whole_is_refused(tmp_path, damage, message):
    tiny_model("llama").save_pretrained(tmp_path)
    damage(tmp_path)
    with pytest.raises(InputError, match=message):
        read_decoder(tmp_path, LEVELS)
