"""The contract test that users run on their own parts."""

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from silvergrace import InputError, testing
from silvergrace.layers.pretrained.vocabulary import TokenVocabulary
from silvergrace.publish.pretrained.weights import Weights
from tests.checkpoints import sid_names, tiny_model, tiny_tokenizer
from tests.custom_modules import Faulty, Moody, Plain
from tests.worlds import WIDTH, catalog, vector_catalog

SIDS = [f"<a_{item % 3}><b_{item % 5}>" for item in range(40)]
ITEMS = vector_catalog(np.random.default_rng(0).normal(size=(40, WIDTH)), sid=SIDS, targeting=["age > 30"] * 40)


class CountsCandidates(nn.Module):
    """A ranker whose fault shows only among more candidates than a publish tries."""

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        scores = inputs["candidates"][:, :, 0]
        return scores + float(scores.size(1) > 16) * torch.arange(scores.size(1), device=scores.device)


def test_sound_parts_pass_together_and_a_wrong_decoder_would_not(tmp_path, device, monkeypatch):
    tiny_model("qwen3").save_pretrained(tmp_path)
    tiny_tokenizer(sid_names(5)).save_pretrained(tmp_path)
    options = {"decoder": tmp_path, "config": {"prompt": {"text": "seen : {history} next", "max_items": 3}}}
    found = testing.check_parts(ITEMS, encoder=Plain(ranks=False), ranker=Moody(ranks=True), device=device, **options)
    assert found.keys() == {"encoder", "ranker", "decoder"}
    assert found["decoder"] < 1e-3

    def load_with_a_fault(*arguments):
        monkeypatch.setattr(TokenVocabulary, "embed", lambda self, tokens: 1.1 * embed(self, tokens))
        return load(*arguments)

    load, embed = testing.load, TokenVocabulary.embed
    monkeypatch.setattr(testing, "load", load_with_a_fault)
    with pytest.raises(AssertionError, match=r"the decoder .* differ from its own"):
        testing.check_parts(ITEMS, device=device, **options)


def test_fp8_is_allowed_its_rounding_which_hides_no_fault(tmp_path, device, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path)
    tiny_tokenizer(sid_names(5)).save_pretrained(tmp_path)
    options = {"decoder": tmp_path, "config": {"compression": {"weights": "fp8"}}, "device": device}
    assert testing.check_parts(ITEMS, **options)["decoder"] > 0.05

    read = Weights.read
    monkeypatch.setattr(Weights, "read", lambda *arguments, **options: 1.005 * read(*arguments, **options))
    with pytest.raises(AssertionError, match=r"the decoder .* differ from its own"):
        testing.check_parts(ITEMS, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("config", [{"retrieval": {"precision": "bfloat16"}}, {"compression": {"weights": "fp8"}}])
@pytest.mark.parametrize("kind", ["t5", "qwen2", "qwen3"])
def test_a_decoder_passes_in_a_gpus_own_types(tmp_path, kind, config):
    tiny_model(kind).save_pretrained(tmp_path)
    tiny_tokenizer(sid_names(5)).save_pretrained(tmp_path)
    assert testing.check_parts(ITEMS, decoder=tmp_path, config=config, device="cuda")["decoder"] > 0


def test_a_faulty_part_fails():
    with pytest.raises(InputError, match="alone differently"):
        testing.check_parts(ITEMS, encoder=Faulty("pads"))
    with pytest.raises(AssertionError, match="the ranker CountsCandidates: served scores differ"):
        testing.check_parts(catalog(40), ranker=CountsCandidates())
    with pytest.raises(InputError, match="nothing to check"):
        testing.check_parts(ITEMS)
