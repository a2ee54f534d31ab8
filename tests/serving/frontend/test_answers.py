"""A worker's arrays become JSON."""

import json
import random

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from silvergrace.indexing.strings import string_table
from silvergrace.runtime.encoding.text_index import TextIndex
from silvergrace.serving.frontend import answers, json_arrays
from silvergrace.serving.worker.commands import InferResult
from tests.fuzzing import fuzz


@fuzz(100)
@given(st.lists(st.text(max_size=3)))
@example(["x" * 15, "", "y" * 15])
@example(['"', "a"])
@example(["\\"])
@example(["a\0"])
def test_any_id_goes_from_its_slot_to_json(ids):
    slots = b"".join(one.encode().ljust(15, b"\0") + bytes([len(one.encode())]) for one in ids)
    answer = InferResult("ann", np.zeros(len(ids), np.float32).tobytes(), bytes(len(ids)), slots)
    assert json.loads(answers.to_json(answer, "v"))["ids"] == ids


@fuzz(100)
@given(st.lists(st.lists(st.text(max_size=3), min_size=1), min_size=1, max_size=3), st.randoms())
@example([['"', "a"], ["\\", "\0"]], random.Random(0))
def test_any_id_goes_from_its_segments_table_to_json(segments, rng):
    tables, names = [], {}
    for first, ids in zip((0, 1000, 2000), segments):
        tables.append((first, *TextIndex(string_table(ids)).strings()))
        names |= dict(enumerate(ids, first))
    rows = rng.choices(list(names), k=rng.choice([0, 1, 40]))
    sources = bytes(rng.choices([1, 2, 3], k=len(rows)))
    answer = InferResult("hybrid", bytes(4 * len(rows)), sources, np.array(rows, np.int32).tobytes(), True)
    assert json.loads(answers.to_json(answer, "v", tables, arm="a")) == {
        "ids": [names[row] for row in rows],
        "scores": [0.0] * len(rows),
        "sources": [["ann", "generative", "both"][code - 1] for code in sources],
        "mode": "hybrid",
        "model_version": "v",
        "arm": "a",
    }


def test_every_score_is_read_back_exactly():
    rng, powers = np.random.default_rng(0), np.float32(2) ** np.arange(-33, 24, dtype=np.float32)
    spread = rng.choice(powers, 100_000) * rng.uniform(1, 1.999, 100_000) * rng.choice([1, -1], 100_000)
    tens = np.float32(10) ** np.arange(-9, 8, dtype=np.float32)
    edges = [np.nextafter(marks, np.float32(toward)) for marks in (powers[1:], tens) for toward in (0, np.inf)]
    for scores in (spread, np.concatenate([powers, tens, *edges, [0.0, -0.0]]), [1e-20, 1], [1e30], [1e-45], []):
        scores = np.array(scores, np.float32)
        found = json.loads(b"[%b]" % json_arrays.numbers(scores.tobytes()))
        assert list(map(repr, found)) == list(map(repr, scores.tolist()))
