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
    """

    names: list[str]

    def __init__(
        self, names: list[str], values: ValueTable, columns: Tensor, numbers: Tensor, signatures: Tensor
    ) -> None:
        super().__init__()
        self.names = names
        self.values = values
        self.columns: Tensor = nn.Buffer(columns)
        self.numbers: Tensor = nn.Buffer(numbers)
        self.signatures: Tensor = nn.Buffer(signatures)

    def _read_column(self, index: int) -> FilterColumn:
        fields: list[int] = self.columns[index].tolist()
        return FilterColumn(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5], fields[6])

    def _read_values(self, keys: list[str]) -> list[int]:
        return self.values.find(keys)

    def _read_span(self, column: FilterColumn, low: float, high: float) -> tuple[int, int]:
        numbers = self.numbers[column.first : column.first + column.numbers]
        return int(torch.searchsorted(numbers, low)), int(torch.searchsorted(numbers, high, right=True))

    def _read_signatures(self, ids: list[int]) -> list[list[int]]:
        chosen = torch.tensor(ids, dtype=torch.int64, device=self.signatures.device)
        rows: list[list[int]] = self.signatures.index_select(0, chosen).long().tolist()
        return rows
