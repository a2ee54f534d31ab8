"""The answer to one request, and how its sources are coded on their way from the device."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True, eq=False)
class Response:
    """The best eligible items, best first."""

    ids: list[str]
    scores: np.ndarray  # float32
    sources: np.ndarray  # read-only, of "ann", "generative" or "both"
    mode: str  # the one used
    model_version: str
    fields: dict[str, list[Any]] | None = None  # if the request named any: a value for each id, in JSON's types

    def to_dict(self) -> dict[str, Any]:
        """The response in JSON's types."""
        return {
            "ids": self.ids,
            "scores": self.scores.tolist(),
            "sources": self.sources.tolist(),
            "mode": self.mode,
            "model_version": self.model_version,
            **({} if self.fields is None else {"fields": self.fields}),
        }


def source_names() -> list[str]:
    """The name of each source, by its code. This is a function, as TorchScript reads no global."""
    return ["", "ann", "generative", "both"]


SOURCE_NAMES = np.array(source_names(), dtype=object)
