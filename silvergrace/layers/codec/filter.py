"""Compiles a request's filter, on the host, into a program for the Bloom index."""

import torch
from torch import Tensor, nn

from silvergrace.layers.codec.filter_rules import FilterColumn, FilterRules
from silvergrace.layers.codec.strings import ValueTable


class FilterCompiler(FilterRules, nn.Module):
    """Compiles a filter into one program for every order of the items, as they share planes and codes.

    names       the columns, folded
    columns     int64 [columns, fields of FilterColumn]
    numbers     float64 [values]
    signatures  int32 [values, hashes]: a rare value's Bloom planes, or a frequent value's own plane
    kinds       the declared types of some columns
    texts       the columns whose values are given back as text, even 7. It may name some that only upserts bring.
    """

    names: list[str]
    kinds: dict[str, str]
    texts: list[str]

    def __init__(
        self,
        names: list[str],
        values: ValueTable,
        columns: Tensor,
        numbers: Tensor,
        signatures: Tensor,
        kinds: dict[str, str],
        texts: list[str],
    ) -> None:
        super().__init__()
        self.names, self.kinds, self.texts = names, kinds, texts
        self.values = values
        self.columns: Tensor = nn.Buffer(columns)
        self.numbers: Tensor = nn.Buffer(numbers)
        self.signatures: Tensor = nn.Buffer(signatures)

    def _read_column(self, index: int) -> FilterColumn:
        row: list[int] = self.columns[index].tolist()
        return FilterColumn(row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7], row[8], row[9])

    def _read_values(self, keys: list[str]) -> list[int]:
        return self.values.find(keys)

    def _read_key(self, value: int) -> str:
        return self.values.table.read(torch.tensor([value]))[0]

    def _read_span(self, column: FilterColumn, low: float, high: float) -> tuple[int, int]:
        numbers = self.numbers[column.first : column.first + column.numbers]
        return int(torch.searchsorted(numbers, low)), int(torch.searchsorted(numbers, high, right=True))

    def _read_signatures(self, ids: list[int]) -> list[list[int]]:
        chosen = torch.tensor(ids, dtype=torch.int64, device=self.signatures.device)
        rows: list[list[int]] = self.signatures.index_select(0, chosen).long().tolist()
        return rows
