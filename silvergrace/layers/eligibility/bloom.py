"""The Bloom index: the items' attributes, transposed so that one word tests 32 items."""

from torch import Tensor, nn

from silvergrace.kernels.eligibility.admission import FilterArrays
from silvergrace.kernels.eligibility.bloom import filtered_items
from silvergrace.layers.dataclass_layer import dataclass_layer


@dataclass_layer
class BloomIndex(nn.Module):
    """Answers compiled filters for one order of the items. `FilterArrays` describes the buffers."""

    planes: Tensor
    cells: Tensor
    list_offsets: Tensor
    list_codes: Tensor
    hashes: int
    columns: int  # how many of `cells` are the catalog's columns. Spellings and points follow.
    has_points: bool

    def forward(self, programs: Tensor, within: Tensor | None = None) -> Tensor:
        """The live items that pass the programs: int32 [B, any] -> int32 [B, NW]. `within` may be overwritten."""
        return filtered_items(programs, self.arrays(), within)

    def arrays(self) -> FilterArrays:
        return FilterArrays(self.planes, self.cells, self.list_offsets, self.list_codes, self.hashes, self.has_points)
