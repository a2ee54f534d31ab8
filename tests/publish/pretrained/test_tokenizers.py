"""A prompt has the ids that the saved tokenizer gives, or the checkpoint is refused."""

import numpy as np
import pytest

from silvergrace import InputError
from silvergrace.config import PromptConfig
from silvergrace.publish.pretrained.saved_model import SavedModel
from silvergrace.publish.pretrained.template import build_template
from tests.checkpoints import SIZES, sid_names, tiny_model, tiny_tokenizer

tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")

SID = ["<a_1>", "<b_0>"]


def prompt_of(folder, kind, tokenizer, text):
    """The served prompt for a history of one item."""
    tiny_model(kind).config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    saved, sid = SavedModel(folder), [tokenizer.get_vocab()[name] for name in SID]
    config = PromptConfig(text=text, max_items=2)
    return build_template(saved, saved.tokenizer(), config, list(np.array(sid)[:, None])).fill([sid])


@pytest.mark.parametrize("kind", SIZES)
def test_a_tokenizer_of_the_users_own_splits_words_as_it_did_in_training(tmp_path, kind):
    found = prompt_of(tmp_path, kind, tiny_tokenizer(sid_names(2)), "the user has seen : {history} next")
    assert found == [2, 6, 7, 8, 9, 11, 19, 20, 16, 1]


def test_added_tokens_are_written_as_they_were_added_whatever_the_normalizer_makes_of_them(tmp_path):
    tokenizer = tiny_tokenizer([])
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Replace("_", "__")
    tokenizer.add_tokens(sid_names(2))
    assert prompt_of(tmp_path, "llama", tokenizer, "seen {history}") == [2, 9, 19, 20, 1]


def test_a_tokenizer_that_lost_its_vocabulary_is_refused(tmp_path):
    tiny_model("qwen2").config.save_pretrained(tmp_path)
    transformers.Qwen2Tokenizer().save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="has no vocabulary"):
        SavedModel(tmp_path).tokenizer()


def test_special_tokens_that_training_seldom_has_are_named(tmp_path, caplog):
    tokenizer = tiny_tokenizer(sid_names(2))
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    prompt_of(tmp_path, "t5", tokenizer, "{history}")
    assert not caplog.messages
    assert prompt_of(tmp_path, "llama", tokenizer, "<s>{history}") == [2, 2, 19, 20, 1]
    assert [message.split(",")[0] for message in caplog.messages] == [
        "Prompts begin with <s> twice",
        "Prompts end with </s>",
    ]
