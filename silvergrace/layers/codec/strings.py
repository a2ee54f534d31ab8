"""Ids and vocabularies as tensors."""

import torch
from torch import Tensor, nn

from silvergrace.layers.codec.packed_text import find_rows, hash_bytes, read_rows
from silvergrace.layers.dataclass_layer import dataclass_layer


def _encode(text: str) -> list[int]:
    if not torch.jit.is_scripting():
        return list(text.encode(errors="surrogatepass"))
    return [ord(byte) for byte in list(text)]  # a TorchScript string is its UTF-8 bytes


def _decode(data: list[int], ends: list[int]) -> list[str]:
    starts = [0] + ends
    if not torch.jit.is_scripting():
        return [bytes(data[start:end]).decode() for start, end in zip(starts, ends)]
    alphabet = [chr(byte) for byte in range(256)]  # TorchScript's chr is slow
    units = [alphabet[byte] for byte in data]
    return ["".join(units[start:end]) for start, end in zip(starts, ends)]


def join_slices(values: Tensor, offsets: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """`values[offsets[row]:offsets[row + 1]]` for each row, joined, and where each ends."""
    stops = offsets[1:].index_select(0, rows).long()
    lengths = stops - offsets.index_select(0, rows)
    ends = lengths.cumsum(0)
    shifts = torch.repeat_interleave(stops - ends, lengths)
    return values[shifts + torch.arange(shifts.size(0), device=shifts.device)].long(), ends


@dataclass_layer
class StringTable(nn.Module):
    """Maps strings to their rows and back. A hash only picks the bucket: a match is a match of every byte."""

    packed: Tensor  # uint8, the strings' UTF-8
    offsets: Tensor  # [N + 1] into `packed`; int32 where that is enough
    buckets: Tensor  # int32 [buckets + 1] into `members`
    members: Tensor  # int32 [N], the rows in order of bucket

    @torch.jit.export
    def size(self) -> int:
        return self.members.size(0)

    @torch.jit.export
    def find(self, keys: list[str]) -> list[int]:
        """Each key's row, or -1. A string that was given twice is found at its first row."""
        if len(keys) == 0:
            return torch.jit.annotate(list[int], [])
        if not torch.jit.is_scripting():
            if self.packed.is_cpu:
                return find_rows(
                    self.packed.numpy(), self.offsets.numpy(), self.buckets.numpy(), self.members.numpy(), keys
                )
        data: list[int] = []
        hashes: list[int] = []
        ends = [0]
        for key in keys:
            encoded = _encode(key)
            data += encoded
            hashes.append(hash_bytes(encoded))
            ends.append(len(data))
        # The rest is on tensors, as TorchScript takes far longer to make a string of each candidate.
        device = self.buckets.device
        buckets = torch.tensor(hashes, device=device) % (self.buckets.size(0) - 1)
        rows, stops = join_slices(self.members, self.buckets, buckets)
        owners = torch.searchsorted(stops, torch.arange(rows.size(0), device=device), right=True)
        bounds = torch.tensor(ends, device=device)
        lengths = bounds.diff()[owners]
        as_long = (self.offsets[rows + 1] - self.offsets[rows] == lengths).nonzero().squeeze(1)
        rows, owners, lengths = rows[as_long], owners[as_long], lengths[as_long]
        stored, stops = join_slices(self.packed, self.offsets, rows)
        given = join_slices(torch.tensor(data, dtype=torch.int64, device=device), bounds, owners)[0]
        unlike = torch.cat([stops.new_zeros([1]), (stored != given).cumsum(0)])  # before each byte
        same = unlike[stops] == unlike[stops - lengths]
        found = torch.full_like(buckets, -1).scatter_reduce(0, owners[same], rows[same], "amin", include_self=False)
        first: list[int] = found.tolist()
        return first

    @torch.jit.export
    def read(self, rows: Tensor) -> list[str]:
        """The strings at `rows`, a vector of integers on any device."""
        rows = rows.to(self.packed.device, torch.int64)
        if not torch.jit.is_scripting():
            if self.packed.is_cpu:
                return read_rows(self.packed.numpy(), self.offsets.numpy(), rows.contiguous().numpy())
        joined, stops = join_slices(self.packed, self.offsets, rows)
        data: list[int] = joined.tolist()
        ends: list[int] = stops.tolist()
        return _decode(data, ends)


def found_only(rows: list[int]) -> list[int]:
    """What `find` gave, without the -1 of each key that it lacked."""
    found: list[int] = []
    for row in rows:  # TorchScript has no filtered comprehension
        if row >= 0:
            found.append(row)
    return found


@dataclass_layer
class ValueTable(nn.Module):
    """A StringTable that also finds a value by its decomposed spelling, as TorchScript cannot normalise text."""

    table: StringTable  # whose last `len(aliases)` rows are those spellings
    aliases: Tensor  # int32: their values' ids

    @torch.jit.export
    def find(self, keys: list[str]) -> list[int]:
        """Each key's id, or -1."""
        aliases = self.aliases
        count = self.table.size() - aliases.size(0)
        return [row if row < count else int(aliases[row - count]) for row in self.table.find(keys)]
