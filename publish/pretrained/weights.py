"""A checkpoint's tensors, read one at a time from its safetensors files into the layers that keep them."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from silvergrace.errors import InputError
from silvergrace.kernels.transformer.scaled_rows import to_fp8
from silvergrace.layers.pretrained.dense import Dense, NormedDense
from silvergrace.layers.pretrained.vocabulary import TokenVocabulary
from silvergrace.publish.pretrained.saved_model import SavedModel
from silvergrace.text.messages import shown

ACTIVATIONS = {"relu": "relu", "silu": "silu", "swish": "silu", "gelu": "gelu"}
ACTIVATIONS |= dict.fromkeys(["gelu_new", "gelu_pytorch_tanh"], "gelu_tanh")

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_IGNORED = re.compile(r"rotary_emb\.inv_freq$|EncDecAttention\.relative_attention_bias")  # as `transformers` does
_FP8 = torch.empty(0, dtype=torch.float8_e4m3fn)


class Weights:
    """Reads matrices as `precision` says, or by default as bfloat16 if they were saved so, and else as float32."""

    def __init__(self, saved: SavedModel, precision: str | None, fp8: bool) -> None:
        self._saved, self._fp8 = saved, fp8
        self._files: dict[str, str] = {}
        self._shapes: dict[str, list[int]] = {}
        kinds = set()
        for file in _file_names(saved):
            with self._open(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118 - it is no mapping
                    part = tensors.get_slice(name)
                    if part.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                        raise self._error(name, f"is of the type {part.get_dtype()}. Save the model unquantized.")
                    self._files[name], self._shapes[name] = file, part.get_shape()
                    kinds |= {part.get_dtype()} if len(part.get_shape()) == 2 else set()
        self.precision = precision or ("bfloat16" if fp8 or kinds == {"BF16"} else "float32")
        self._dtype: torch.dtype = getattr(torch, self.precision)
        self._unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def size(self) -> int:
        """About how many bytes the layers will take."""
        tables = re.compile("embed_tokens|shared|lm_head")
        return sum(
            math.prod(shape) * (1 if self._fp8 and not tables.search(name) else self._dtype.itemsize)
            for name, shape in self._shapes.items()
        )

    def read(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if name not in self._files:
            for other in (other for other in self._files if other.replace(".base_layer", "").endswith(name)):
                raise self._error(other, "is of a wrapped model. Unwrap it, merge any adapter, and save it again.")
            raise self._error(name, "is missing. Save the whole model, with its head.")
        if self._shapes[name] != list(shape):
            raise self._error(name, f"has the shape {self._shapes[name]}, and config.json implies {list(shape)}.")
        self._unread.discard(name)
        # Opened anew and copied, as a tensor is a view of the mapped file and would keep all that was read in memory.
        with self._open(self._files[name]) as tensors:
            tensor = tensors.get_tensor(name).to(dtype, copy=True)
        if not all(end.isfinite() for end in tensor.aminmax()):
            raise self._error(name, "holds NaN or infinity. Give the weights from before training diverged.")
        return tensor

    def dense(self, outputs: Mapping[str, int], inputs: int, biased: bool = False) -> Dense:
        """One layer that gives the `outputs` of several, by their names, side by side."""
        weight = torch.cat(
            [self.read(f"{name}.weight", size, inputs, dtype=self._dtype) for name, size in outputs.items()]
        )
        biases = [self.read(f"{name}.bias", size, dtype=self._dtype) for name, size in outputs.items() if biased]
        bias = torch.cat(biases) if biased else None
        if not self._fp8 or len(weight) % 16 or inputs % 16:  # the tensor cores take no other sizes
            return Dense(weight, bias, None)
        codes, scales = to_fp8(weight, _FP8)
        return Dense(codes, bias, scales.view(1, -1))

    def normed(self, norm: str, epsilon: float, dense: Dense) -> NormedDense:
        return NormedDense(self.read(f"{norm}.weight", dense.weight.size(1)), float(epsilon), dense)

    def vocabulary(self, tables: list[str], tied: bool, gain: Tensor, epsilon: float) -> TokenVocabulary:
        """The vocabulary, as yet without codes. `tables` are the names under which the embeddings may be saved.

        As in `transformers`, a saved head that differs from the embeddings counts even if the config ties them.
        """
        shape = self._saved.config.vocab_size, len(gain)
        names = [name for name in tables if name in self] or ["lm_head.weight" if tied else tables[0]]
        embeddings, head = self.read(names[0], *shape, dtype=self._dtype), None
        for name in names[1:]:
            if not torch.equal(self.read(name, *shape, dtype=self._dtype), embeddings):
                raise self._error(name, f"differs from {names[0]}, which is not implemented.")
        if "lm_head.weight" in self or not tied:
            head = self.read("lm_head.weight", *shape, dtype=self._dtype)
            head = None if torch.equal(head, embeddings) else head
        return TokenVocabulary(embeddings, head, gain, float(epsilon), torch.zeros(0, 0), torch.zeros(0, 0))

    def activation(self, key: str, name: str) -> str:
        if name not in ACTIVATIONS:
            raise self._saved.lacks(key, name, f"These are: {', '.join(ACTIVATIONS)}.")
        return ACTIVATIONS[name]

    def check_all_read(self) -> None:
        """Refuses a tensor that no layer took, which must belong to another architecture."""
        if left := sorted(name for name in self._unread if not _IGNORED.search(name)):
            raise self._error(left[0], f"is no part of {self._saved.kind} with this config. Save the model without it.")

    def _error(self, name: str, fault: str) -> InputError:
        return InputError(f"{self._saved.name}: the tensor {shown(name)} {fault}")

    @contextmanager
    def _open(self, file: str) -> Iterator[Any]:
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(self._saved.folder / file, "pt") as tensors:
                yield tensors
        except (OSError, SafetensorError) as error:
            raise InputError(f"{self._saved.name}, {file}: {error}. Save or copy the model again.") from None


def _file_names(saved: SavedModel) -> list[str]:
    if (saved.folder / _WHOLE).exists():
        return [_WHOLE]
    if not (saved.folder / _INDEX).exists():
        raise InputError(
            f"{saved.name} has no {_WHOLE}. Weights in a pickle, such as pytorch_model.bin, are never read: load the "
            "model in transformers, and call save_pretrained."
        )
    places = saved.read_json(_INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) and "/" not in file for file in places.values()):
        raise InputError(f"{saved.name}, {_INDEX}: weight_map must name a file of this folder for each tensor.")
    return sorted(set(places.values()))
