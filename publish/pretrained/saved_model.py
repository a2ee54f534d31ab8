"""The folder that `save_pretrained` wrote: its config and its tokenizer. No code in it is run, and no pickle read.

To add an architecture, name it in `CLASSES`. A variant of Llama needs only its weights' names and settings in
`causal.py`. Read the model's source in `transformers`, refuse each setting that changes the result and is not
implemented, and add its variants to tests/publish/pretrained/test_architectures.py.
"""

import json
import math
import os
from pathlib import Path
from typing import Any

from silvergrace.errors import InputError
from silvergrace.text.messages import shown

CLASSES = {
    "t5": ("T5ForConditionalGeneration", "T5WithLMHeadModel"),
    "llama": ("LlamaForCausalLM",),
    "qwen2": ("Qwen2ForCausalLM",),
    "qwen3": ("Qwen3ForCausalLM",),
}
# Any model's config may hold these, and `transformers` then computes something else.
_LACKING = (
    "auto_map",
    "quantization_config",
    "per_layer_config",
    "kv_sharing_modes",
    "attention_chunk_size",
    "transformers_weights",
)
_POSITIVE = ("num_attention_heads", "head_dim", "rms_norm_eps", "layer_norm_epsilon")  # which it does not check
_WHOLE_TOKENIZER = "tokenizer.json"
_TOKENIZER_FILES = (_WHOLE_TOKENIZER, "tokenizer_config.json", "vocab.json", "tokenizer.model", "spiece.model")
_DOWNLOADED = ["*.json", "model*.safetensors", "*.model", "*.txt"]


class SavedModel:
    """A checkpoint of an architecture that we have. `config` is as `transformers` reads it, with its defaults."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        try:
            from transformers import AutoConfig
        except ImportError:
            raise InputError("--decoder needs transformers. Install it: pip install 'silvergrace[decoder]'.") from None
        self.folder, self.name = _folder(source), str(source)
        if (self.folder / "adapter_config.json").exists():
            raise InputError(f"{self.name} holds an adapter. Call merge_and_unload(), and save the whole model.")
        written = self.read_json("config.json")
        self.kind = str(written.get("model_type"))
        if self.kind not in CLASSES:
            raise self.lacks("model_type", self.kind, f"Give a model of one of these types: {', '.join(CLASSES)}.")
        known, classes = CLASSES[self.kind], written.get("architectures") or []
        if not isinstance(classes, list) or any(name not in known for name in classes):
            raise self.lacks("architectures", classes, f"If your class gives the logits of {known[0]}, name that.")
        for key in _LACKING:
            if written.get(key):
                raise self.lacks(key, written[key], "Save the model without it.")
        try:
            self.config: Any = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # its checks share no narrower class
            raise InputError(f"{self.name}, config.json: transformers refuses it: {_reason(error)}") from None
        for key in _POSITIVE:
            value = getattr(self.config, key, None)
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise self.lacks(key, value, "Give a number above 0.")
        if not getattr(self.config, "is_causal", True):
            raise self.lacks("is_causal", False, "Give a model that was trained to predict the next token.")

    def lacks(self, key: str, value: object, advice: str) -> InputError:
        return InputError(f"{self.name}, config.json: {key} is {shown(value)}, which is not implemented. {advice}")

    def read_json(self, name: str, optional: bool = False) -> dict[str, Any]:
        if optional and not (self.folder / name).exists():
            return {}
        try:
            found = json.loads((self.folder / name).read_bytes())
        except OSError as error:
            raise InputError(
                f"{self.name}, {name}: {error.strerror}. Give the folder that save_pretrained wrote."
            ) from None
        except json.JSONDecodeError as error:
            raise InputError(
                f"{self.name}, {name}, line {error.lineno}: this is not JSON: {error.msg}. Correct it, or copy the "
                "model again."
            ) from None
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict):
            raise InputError(f"{self.name}, {name}: this is not a JSON object. Save or copy the model again.")
        return found

    def special_token(self, *roles: str) -> int | None:
        """The id for the first of the roles, such as "bos", that the model has a token for."""
        for role in roles:
            if (token := getattr(self.config, f"{role}_token_id", None)) is None:
                token = self.read_json("generation_config.json", optional=True).get(f"{role}_token_id")
            token = token[0] if isinstance(token, list) and token else token
            if isinstance(token, int) and 0 <= token < self.config.vocab_size:
                return token
        return None

    def tokenizer(self) -> Any | None:
        """The tokenizer as it was saved, or None if none was."""
        from transformers import AutoTokenizer, PreTrainedTokenizerFast
        from transformers.utils.import_utils import is_protobuf_available, is_sentencepiece_available

        if not (held := [name for name in _TOKENIZER_FILES if (self.folder / name).exists()]):
            return None
        if self.read_json("tokenizer_config.json", optional=True).get("auto_map"):
            raise InputError(
                f"{self.name}, tokenizer_config.json: auto_map names code of the model's own, which is never run. "
                "Save the tokenizer as one of transformers' classes."
            )
        whole = _WHOLE_TOKENIZER in held
        if not whole and held[-1].endswith(".model") and not (is_sentencepiece_available() and is_protobuf_available()):
            raise InputError(f"{self.name}: reading {held[-1]} takes two packages: pip install sentencepiece protobuf.")
        # A model's own class would keep only the file's vocabulary, and split a text by rules of its own.
        family: Any = PreTrainedTokenizerFast if whole else AutoTokenizer
        try:
            tokenizer = family.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # `tokenizers` raises plain Exception
            raise InputError(f"{self.name}: transformers cannot load its tokenizer: {_reason(error)}") from None
        # Without its vocabulary a tokenizer still loads, and gives the added tokens other ids.
        for name in () if whole else tokenizer.vocab_files_names.values():
            if name != _WHOLE_TOKENIZER and not (self.folder / name).exists():
                raise InputError(
                    f"{self.name} has neither {_WHOLE_TOKENIZER} nor {name}, so its tokenizer has no vocabulary. Copy "
                    "all the files that the tokenizer's save_pretrained wrote."
                )
        return tokenizer


def _folder(source: str | os.PathLike[str]) -> Path:
    """The folder of that name, or else a copy of that model of the hub."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"decoder must be a folder or a name on the hub, not {type(source).__name__}. Save it first.")
    if os.fspath(source) and os.path.isdir(source):
        return Path(source)
    if not isinstance(source, str) or os.path.exists(source) or source.startswith((".", "/", "~")):
        raise InputError(f"--decoder: {source} is not a folder. Give the one that save_pretrained wrote.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, allow_patterns=_DOWNLOADED, ignore_patterns=["*/*"]))
    except Exception as error:  # of the name, the network or the disk
        raise InputError(
            f"--decoder: {shown(source)} is not a folder, and cannot be fetched from the hub: {_reason(error)}"
        ) from None


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
