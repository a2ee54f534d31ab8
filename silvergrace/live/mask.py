"""Which items of a segment are paused or removed. It keeps the live plane of the Bloom index, which kernels read."""

from collections.abc import Collection, Sequence
from itertools import chain, compress

import numpy as np
import torch
from torch import Tensor

from silvergrace.catalog.column_names import OWNERS
from silvergrace.indexing.bloom import stripe
from silvergrace.indexing.read_back import read_lists
from silvergrace.kernels.select.bitmap import bit_values, pack_bits
from silvergrace.layers.eligibility.bloom import BloomIndex
from silvergrace.layers.generative.generator import Generator
from silvergrace.live.item_pages import PAUSED, UNLISTED
from silvergrace.live.pauses import Coverage, Names
from silvergrace.runtime.index import Segment

ITEM, CAMPAIGN, ADVERTISER, REPLACED = 1, 2, 4, 8  # the first three are pauses, in the order of `Names`
ABSENT = 16  # the file itself does not serve it


class LiveMask:
    """The reasons against each item of one segment, on the device."""

    def __init__(self, segment: Segment, generator: Generator | None = None) -> None:
        """The segment's `generator` has a second Bloom index, in the order of its trie."""
        self._segment, self._filters, self._bloom = segment, segment.filters, segment.eligibility.bloom
        self._views: list[tuple[BloomIndex, Tensor | None]] = [(self._bloom, None)]  # with the item at each position
        if generator is not None:
            self._views.append((generator.eligibility.bloom, generator.trie.rows))
        live, count = self._bloom.planes[0], segment.ids.size()
        self._reasons = ((live[:, None] & bit_values(live.device)) == 0).flatten()[:count].to(torch.uint8) * ABSENT
        self._owners: dict[str, set[int]] = {name: set() for name in OWNERS}  # the codes that are paused

    def coverage(self, names: Names) -> Coverage:
        rows = self._segment.find(names.item_ids)
        found = [list(compress(names.item_ids, rows >= 0))]
        covered = [torch.from_numpy(rows[rows >= 0]).to(self._reasons.device).long()]
        for column, keys in zip(OWNERS, names[1:]):
            codes, present = self._filters.codes(column, keys).tolist(), set()
            if wanted := set(codes) - {-1}:
                covered.append((self._having(column, wanted) > (self._reasons & REPLACED)).nonzero()[:, 0])
                cells = self._cells(column)[covered[-1]].unique().tolist()
                present = {*cells, *chain(*read_lists(self._bloom, [one for one in cells if one < -1]).values())}
            found.append([key for key, code in zip(keys, codes) if code in present])
        every = covered[0] if len(covered) == 1 else torch.cat(covered).unique()
        return Coverage(len(every), int(self._reasons[every].count_nonzero()) if len(every) else 0, Names(*found))

    def pause(self, names: Sequence[Collection[str]], paused: bool) -> None:
        """Pauses or resumes `names`, which are as `Names`. A name that the segment lacks does nothing."""
        self.mark(ITEM, self._segment.positions.known(list(names[0])), paused)
        for reason, column, keys in zip((CAMPAIGN, ADVERTISER), OWNERS, names[1:]):
            if codes := set(self._filters.codes(column, list(keys)).tolist()) - {-1}:
                self._owners[column] = self._owners[column] | codes if paused else self._owners[column] - codes
                self._mark_owners(reason, column, self._owners[column])

    def mark(self, reason: int, positions: np.ndarray, holds: bool = True) -> None:
        if len(positions):
            rows = torch.from_numpy(positions).to(self._reasons.device).long()
            self._reasons[rows] = self._reasons[rows] & (0xFF ^ reason) | reason * holds

    def reasons(self) -> Tensor:
        """A copy of each item's reasons, for `statuses_of`."""
        return self._reasons.clone()

    def warmup(self) -> None:
        """Takes every step of `pause`, for the reason 0, which is none."""
        self.mark(0, np.zeros(1, np.int32))
        for column in OWNERS:
            if column in self._filters.names and self._filters.size:
                self._mark_owners(0, column, {0})
                self._cells(column)[self._having(column, {0}).nonzero()[:1, 0]].unique()

    def planes(self) -> list[Tensor]:
        """The live items of each view, for `show`."""
        live = self._reasons == 0
        return [
            pack_bits(stripe(live if rows is None else live.index_select(0, rows), False)) for _, rows in self._views
        ]

    def show(self, planes: list[Tensor]) -> None:
        """Writes the planes in place, so that the CUDA graphs go on reading the same addresses."""
        for (bloom, _), plane in zip(self._views, planes):
            bloom.planes[0].copy_(plane)

    def _mark_owners(self, reason: int, column: str, codes: set[int]) -> None:
        self._reasons.bitwise_and_(0xFF ^ reason).bitwise_or_(self._having(column, codes) * reason)

    def _having(self, name: str, codes: set[int]) -> Tensor:
        """Which items have one of `codes` in the column, as uint8 [N]."""
        wanted = self._reasons.new_zeros(self._filters.size)
        wanted[torch.tensor(list(codes), dtype=torch.int64, device=wanted.device)] = 1
        before = torch.nn.functional.pad(wanted.index_select(0, self._bloom.list_codes).cumsum(0), [1, 0])
        lists = (before[self._bloom.list_offsets].diff() > 0).to(torch.uint8)
        by_cell = torch.cat([lists.flip(0), wanted.new_zeros(1), wanted])
        return by_cell.index_select(0, self._cells(name) + len(lists) + 1)

    def _cells(self, name: str) -> Tensor:
        return self._bloom.cells[self._filters.names.index(name)].T.flatten()[: len(self._reasons)]


def statuses_of(reasons: Tensor) -> np.ndarray:
    """Each item's status, but for its flight."""
    return (reasons > 0).to(torch.uint8).mul_(PAUSED).masked_fill_(reasons >= REPLACED, UNLISTED).cpu().numpy()
