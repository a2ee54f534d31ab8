"""Builds the value model: finds what each name of the formula means, and bakes in the columns that it reads."""

import logging

import numpy as np
import torch
from torch import Tensor

from silvergrace.catalog.column_names import column_name
from silvergrace.catalog.columns import Items
from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.indexing.numbers import row_numbers
from silvergrace.layers.ranking.tasks import ESTIMATES
from silvergrace.layers.ranking.value import ValueModel
from silvergrace.rules.formula import LARGEST, FormulaStep, parse_formula
from silvergrace.text.messages import shown, suggest

log = logging.getLogger("silvergrace")

_KEY = "the config, key value.formula"


def check_value(items: Items, config: Config, trained: bool) -> None:
    """Checks the formula's names and columns before training, which may take hours."""
    if not trained and config.ranker.tasks:
        raise InputError("the config: ranker.tasks are learned from events. Give --events, or --from a model.")
    if not trained and "relevance" in formula_names(config):
        raise InputError(f"{_KEY}: relevance is learned from events. Give --events, or use score, the dot product.")
    for step in dict.fromkeys(_steps(config)):
        if step.kind == "name" and _estimate(step.name, items, config) is None:
            if nulls := int(np.isnan(_column(items, step.name)).sum()):
                log.warning("%s of the items have no %s, which the formula reads as %g.", f"{nulls:,}", *step[1:])


def build_value(items: Items, config: Config, order: Tensor) -> ValueModel | None:
    """The value model, in which row r holds the item `order[r]`, or None without a formula."""
    steps: list[tuple[str, int]] = []
    constants: list[float] = []
    columns = formula_columns(config)
    for step in _steps(config):
        if step.kind == "constant":
            steps.append(("constant", len(constants)))
            constants.append(step.number)
        elif step.kind != "name":
            steps.append((step.kind, 0))
        elif (estimate := _estimate(step.name, items, config)) is not None:
            steps.append(("estimate", estimate))
        else:
            steps.append(("column", columns.index(step)))
    if not steps:
        return None
    (kinds, operands), cells = zip(*steps), value_columns(items, config, order)
    return ValueModel(list(kinds), list(operands), torch.tensor(constants, dtype=torch.float32), cells)


def value_columns(items: Items, config: Config, order: Tensor) -> Tensor:
    columns = formula_columns(config)
    cells = torch.empty(len(columns), len(order), dtype=torch.float32)
    for place, step in enumerate(columns):
        cells[place] = torch.from_numpy(formula_cells(_column(items, step.name), step))[order]
    return cells


def formula_cells(numbers: np.ndarray, step: FormulaStep) -> np.ndarray:
    """A column's numbers, with NaN for null, as one step of the formula reads them."""
    return np.nan_to_num(numbers, nan=step.number).clip(-LARGEST, LARGEST)


def formula_names(config: Config) -> set[str]:
    return {step.name for step in _steps(config) if step.kind == "name"}


def estimate_names(config: Config) -> list[str]:
    """The names of what `TaskHeads` gives."""
    return [*ESTIMATES, *map(column_name, config.ranker.tasks)]


def formula_columns(config: Config) -> list[FormulaStep]:
    estimates = estimate_names(config)
    return [step for step in dict.fromkeys(_steps(config)) if step.kind == "name" and step.name not in estimates]


def _steps(config: Config) -> list[FormulaStep]:
    steps = [] if config.value.formula is None else parse_formula(config.value.formula)
    return [step._replace(name=column_name(step.name)) for step in steps]


def _estimate(name: str, items: Items, config: Config) -> int | None:
    """A name's place among what `TaskHeads` gives, or None for a column."""
    estimates = estimate_names(config)
    if name in estimates and name in items.attributes:
        raise InputError(
            f"{_KEY}: {shown(name)} is both an estimate of the ranker's and a column of {items.name}. "
            f"Rename the column: under [columns.items], write another_name = {shown(name)}."
        )
    if name not in estimates and name not in items.attributes:
        raise InputError(
            f"{_KEY}: {shown(name)} is neither one of the model's ranker.tasks nor a column of {items.name}. "
            + suggest(name, [*estimates, *items.attributes])
        )
    return estimates.index(name) if name in estimates else None


def _column(items: Items, name: str) -> np.ndarray:
    attribute = items.attributes[name]
    numbers = row_numbers(attribute)
    if len(bad := np.flatnonzero(np.isnan(numbers) & attribute.present)):
        raise InputError(
            f"{items.locate(int(bad[0]), name)}: value.formula reads this column, so the cell must be one number, "
            f"a boolean or empty. ({len(bad):,} of {len(numbers):,} rows are not.)"
        )
    return numbers
