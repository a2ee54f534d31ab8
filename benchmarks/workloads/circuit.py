"""Generated rules in the form that the compiler would give them, made on the GPU in a second rather than parsed."""

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.workloads.rules import VALUES, Clause, RuleSet
from silvergrace.indexing.circuit import Circuit
from silvergrace.indexing.eligibility import Rules
from silvergrace.indexing.strings import join_keys, value_table
from silvergrace.kernels.eligibility.gate_layout import FAN_IN, TRUE
from silvergrace.layers.codec.typed_values import TypedTests
from silvergrace.layers.codec.user_keys import key_prefixes

_AGE = 1  # value id 0 is the time's slot


def compiled(rules: RuleSet, rule_of: np.ndarray) -> Rules:
    device, sizes = rules.ages.device, {**VALUES, "audience": rules.size}
    pseudo = ["", key_prefixes("age").numeric, *(key_prefixes(name).present for name in sizes)]
    counts = torch.tensor([len(pseudo), *sizes.values()])
    first_value = dict(zip(sizes, counts.cumsum(0).tolist()))

    # The first set tests ask whether each attribute is present.
    set_lengths, set_values = [counts.new_ones(len(sizes)).to(device)], [torch.arange(2, len(pseudo), device=device)]
    literals = torch.full((rules.size, 2 * len(rules.clauses) + 1), TRUE, dtype=torch.int32, device=device)
    for place, clause in enumerate(rules.clauses):
        test_of, first_use = _share_tests(clause)
        facts = 1 + sum(map(len, set_lengths)) + test_of
        set_lengths.append(clause.lengths[first_use])
        set_values.append(first_value[clause.attribute] + clause.values[first_use.repeat_interleave(clause.lengths)])
        literals[clause.rules, 2 * place] = (2 * facts + clause.negated).int()
        if clause.negated:
            literals[clause.rules, 2 * place + 1] = 2 * (1 + list(sizes).index(clause.attribute))
    set_offsets = pad(torch.cat(set_lengths).cumsum(0), [1, 0])

    aged = rules.ages[:, 0] > 0
    ranges, range_of = (rules.ages[aged, 0] * 256 + rules.ages[aged, 1]).unique(return_inverse=True)
    literals[aged, -1] = 2 * (len(set_offsets) + range_of).int()

    # One gate for each rule. Where its inputs are too many, the last of them go to a gate below it.
    first_gate = len(set_offsets) + len(ranges)
    literals = literals.sort(1, descending=True).values
    wide = literals[:, FAN_IN] != TRUE
    below = literals[wide, FAN_IN - 1 : 2 * FAN_IN - 1]
    literals[wide, FAN_IN - 1] = 2 * (first_gate + rules.size + torch.arange(len(below), device=device)).int()
    gates = torch.cat([literals[:, :FAN_IN], below])
    circuit = Circuit(
        attributes=(torch.repeat_interleave(counts) - 1).int().to(device),
        set_offsets=set_offsets,
        set_values=torch.cat(set_values).int(),
        range_slots=torch.full_like(ranges, _AGE, dtype=torch.int32),
        range_bounds=torch.stack([ranges // 256, ranges % 256], 1).double(),
        gate_offsets=pad((gates != TRUE).sum(1).cumsum(0), [1, 0]),
        gate_literals=gates[gates != TRUE],
        gate_levels=1 + pad(wide, [0, len(below)]).int(),
        rules=2 * (first_gate + torch.arange(rules.size, dtype=torch.int32, device=device)),
    )

    text = pa.large_string()
    prefixes = [pa.repeat(pa.scalar(key_prefixes(name).value + "v", text), size) for name, size in sizes.items()]
    keys = [join_keys(prefix, pa.array(np.arange(len(prefix))).cast(text)) for prefix in prefixes]
    joined = pa.concat_arrays([pa.array(pseudo, text), *keys])
    values = value_table(pa.repeat(pa.scalar("", text), len(joined)), joined)
    return Rules(circuit, values, TypedTests({}, {}, [], {}), rule_of, np.zeros(rules.size, bool))


def _share_tests(clause: Clause) -> tuple[Tensor, Tensor]:
    """Each list's test, numbered in order of first use, and whether the list is that first use."""
    hashes = torch.randint(2**62, (int(clause.values.max()) + 1,), device=clause.values.device)
    sums = hashes[clause.values].cumsum(0)[clause.lengths.cumsum(0) - 1]
    group = sums.diff(prepend=sums.new_zeros(1)).unique(return_inverse=True)[1]
    order = torch.arange(len(group), device=group.device)
    first = torch.empty_like(order).scatter_reduce_(0, group, order, "amin", include_self=False)[group]
    return ((first == order).cumsum(0) - 1)[first], first == order
