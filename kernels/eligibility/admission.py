"""The tensors that decide which items a batch may be shown."""

from typing import NamedTuple

from torch import Tensor


class FilterArrays(NamedTuple):
    """The Bloom index of the items' attributes, and the stored values that settle its hits."""

    planes: Tensor  # int32 [planes, NW]; plane 0 holds the live items
    cells: Tensor  # int32 [columns, 32, NW], striped: a code, -1 for none, -2 - the index of a list, or a coordinate
    list_offsets: Tensor  # int64 [lists + 1] into `list_codes`
    list_codes: Tensor  # int32
    hashes: int  # planes in a signature
    has_points: bool = False  # whether a program may have a CIRCLE. If not, the kernels are compiled without it.


class Admission(NamedTuple):
    """All that decides which items a batch may be shown, for one order of the items."""

    facts: Tensor  # int32 [ceil(B / 32), facts]
    literals: Tensor  # int32 [0 to 2, 32, NW], striped: each item's rule and its flight, where the catalog has any
    programs: Tensor  # int32 [B, any]: the compiled filters
    arrays: FilterArrays
    exclude: Tensor  # int32 [B, any]: positions, and then -1
    allowed: Tensor | None = None  # int32 [B, NW]: where some request names its candidates, the bits of those
