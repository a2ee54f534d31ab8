import math
import random

import numpy as np
import pytest
import torch

from silvergrace.config import Config, FilterConfig
from silvergrace.errors import InputError
from silvergrace.indexing import eligibility
from silvergrace.layers.codec.filter_rules import FilterColumn
from silvergrace.machine import parallel
from tests.catalogs import Catalog, make_items
from tests.random_rules import random_rule, random_user, verdict


def test_equal_rules_tests_and_flights_are_stored_once():
    rules = ["a IN (1, 2) AND b > 3", "a IN (1, 2) AND b > 3", "b > 3 AND A IN (2, 1)", None, " ", "TRUE"]
    report = Catalog(make_items(rules, flights=[(1, 2)] * 3 + [(1, 3)] * 2 + [(-math.inf, math.inf)])).report
    expected = {"distinct_rules": 3, "distinct_tests": 2, "gates": 1, "distinct_flights": 2, "empty_targeting": 2}
    assert expected.items() <= report.items()


def test_chunks_change_neither_answers_nor_sharing(monkeypatch):
    rng = random.Random(0)
    rules, users = [random_rule(rng) for _ in range(100)], [random_user(rng) for _ in range(20)]
    items = make_items([rule.text for rule in rules])
    whole = Catalog(items)
    monkeypatch.setattr(eligibility, "_CHUNK", 7)
    split = Catalog(items)
    assert split.report["distinct_tests"] == whole.report["distinct_tests"]
    assert split.eligible([{"user": user} for user in users]) == [
        [i for i, rule in enumerate(rules) if verdict(rule, user)] for user in users
    ]


@pytest.mark.slow
def test_processes_give_the_same_circuit_and_the_first_bad_rule(monkeypatch):
    rng = random.Random(0)
    texts = [random_rule(rng).text for _ in range(100)]
    monkeypatch.setattr(eligibility, "_CHUNK", 7)
    alone = eligibility.compile_rules(make_items(texts), Config())
    monkeypatch.setattr(eligibility, "_BYTES_PER_PROCESS", 1)
    monkeypatch.setattr(parallel, "cpu_count", lambda: 2)
    shared = eligibility.compile_rules(make_items(texts), Config())
    assert all(map(torch.equal, vars(alone.circuit).values(), vars(shared.circuit).values()))
    texts[50], texts[90] = "age = old", "("
    with pytest.raises(InputError, match=r"row 52, field targeting: .*text needs quotes"):
        eligibility.compile_rules(make_items(texts), Config())


@pytest.mark.parametrize(
    ("rule", "message"), [("age = old", "text needs quotes"), ("aeg = 1", "not a declared user attribute")]
)
def test_a_bad_rule_is_reported_at_its_first_row(monkeypatch, rule, message):
    monkeypatch.setattr(eligibility, "_CHUNK", 2)
    items = make_items(["age = 1", None, "age = 1", "age = 2", rule, rule, "("])
    with pytest.raises(InputError, match=f"^items.csv, row 6, field targeting: .*{message}"):
        Catalog(items, config=Config(user_attributes={"age": "number"}))


def test_only_frequent_values_get_exact_planes():
    rows = [{"shop": "big" if i % 2 else f"small {i}"} for i in range(1000)]
    compiler = Catalog(make_items(rows=rows)).layers.encoder.compiler
    column = FilterColumn(*compiler.columns[0].tolist())
    assert (compiler.signatures[:, 0] < column.bloom).sum() == 1
    assert len(np.unique(compiler.signatures, axis=0)) == 501
    assert not column.collides


@pytest.mark.parametrize("settings", [FilterConfig(256, 8, 0), FilterConfig(1, 8, 0), FilterConfig(256, 1, 1024)])
def test_the_extreme_settings_change_no_answer(settings):
    rows = [{"tags": list(range(i, i + 9)), "never": None, "empty": []} for i in range(50)]
    catalog = Catalog(make_items(rows=rows), config=Config(filter=settings))
    filters = ["tags != 20", "never IS NULL AND empty != 1 AND NOT empty > 1", "never != 1 OR empty = 1"]
    assert catalog.eligible([{"filter": text} for text in filters]) == [[*range(12), *range(21, 50)], [*range(50)], []]
