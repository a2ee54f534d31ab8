"""An encoded request as one run of bytes, which goes between processes and into a batch without being read.

Its int32 words are the `SCALARS`, the length of each of the `LISTS`, and then the elements of those. To give a request
another field, name it in one of the two, in the place that it has in `Encoded`.
"""

import struct
from array import array
from typing import Any

import msgspec
import numpy as np

SCALARS = ("k", "decode", "search", "rank", "cap", "cap_column", "estimates", "has_candidates")
LISTS = {  # and the type of their elements, as `array` and NumPy both name it
    "vector": "f",
    "history": "i",
    "features": "i",
    "tokens": "i",
    "exclude": "i",
    "candidates": "i",
    "values": "i",
    "number_slots": "i",
    "numbers": "d",
    "filter": "i",
}

_HEADER = struct.Struct(f"{len(SCALARS) + len(LISTS)}i")
_PLACES, _TYPES = {name: place for place, name in enumerate([*SCALARS, *LISTS])}, list(LISTS.values())
_SIZES = [array(code).itemsize for code in _TYPES]
_lengths = struct.Struct(f"{4 * (len(SCALARS) + 1)}x{len(LISTS) - 1}i").unpack_from


class PackedRequest(msgspec.Struct, array_like=True, gc=False):
    """An `Encoded`, packed. Any field of that can be read as an attribute, and the first five cost nothing."""

    k: int
    decode: bool
    search: bool
    rank: bool
    cap: int
    data: bytes
    generation: int = 0  # of the `RequestEncoding` that made it, for which alone it is right
    fresh: "tuple[PackedRequest, ...]" = ()
    wide: bool = False  # whether it names candidates, or excludes campaigns or advertisers
    fields: list[str] | None = None

    @property
    def mode(self) -> str:
        return "ann" if not self.decode else "hybrid" if self.search else "generative"

    def lengths(self) -> tuple[int, ...]:
        """The lengths of the `LISTS` after the vector."""
        return _lengths(self.data)

    def replace(self, **changed: Any) -> "PackedRequest":
        packed = pack(*[changed[name] if name in changed else getattr(self, name) for name in _PLACES])
        packed.generation, packed.fresh, packed.wide, packed.fields = (
            self.generation,
            self.fresh,
            self.wide,
            self.fields,
        )
        return packed

    def __getattr__(self, name: str) -> Any:
        if (place := _PLACES.get(name)) is None:
            raise AttributeError(name)
        header = _HEADER.unpack_from(self.data)
        if name not in LISTS:
            return header[place]
        before = sum([length * size for length, size in zip(header[len(SCALARS) : place], _SIZES)])
        elements = np.frombuffer(self.data, LISTS[name], header[place], _HEADER.size + before)
        return elements if len(elements) or name != "vector" else None


def pack(*fields: Any) -> PackedRequest:
    """Packs the fields of an `Encoded`. A list may be an array of its type, and None is empty."""
    parts: list[Any] = []
    for one, code in zip(fields[len(SCALARS) :], _TYPES, strict=True):
        parts.append(b"" if one is None else array(code, one) if type(one) is list else np.ascontiguousarray(one, code))
    header = _HEADER.pack(*fields[: len(SCALARS)], *map(len, parts))
    return PackedRequest(fields[0], fields[1], fields[2], fields[3], fields[4], b"".join([header, *parts]))
