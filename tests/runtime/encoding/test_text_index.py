import random

import numpy as np
import pyarrow as pa
import pytest

from silvergrace.indexing.strings import string_table, value_table
from silvergrace.layers.codec.strings import StringTable
from silvergrace.runtime.encoding.keys import joined
from silvergrace.runtime.encoding.text_index import TextIndex
from tests.layers.codec.test_strings import AWKWARD


def known(table, keys):
    return TextIndex(table).known(keys).tolist()


@pytest.mark.parametrize("wide", [False, True])
def test_any_text_is_found(wide):
    table = string_table(AWKWARD)
    table = StringTable(table.packed, table.offsets.long(), table.buckets, table.members) if wide else table
    assert known(table, AWKWARD) == list(range(len(AWKWARD)))
    assert [known(table, [key]) for key in AWKWARD] == [[row] for row in range(len(AWKWARD))]
    assert known(table, ["A", "a\0\0", "x" * 4999, "\u6771", "7", "", "7", ""]) == [6, 0, 6, 0]


def test_a_key_that_holds_the_separator_is_not_two_keys():
    assert known(string_table(["a", "b"]), ["a\0b"]) == []
    assert known(string_table(["a", "b"]), ["b", "a\0"]) == [1]


@pytest.mark.parametrize("count", [0, 1, 2, 3, 255, 256, 257, 3000])
def test_agrees_with_a_dict(count):
    rng = random.Random(count)
    words = ["".join(rng.choices("ab\u00e9\u6771", k=rng.randint(0, 7))) for _ in range(count + 1000)]
    first = {word: row for row, word in reversed(list(enumerate(words[:count])))}
    assert known(string_table(words[:count]), words) == [first[word] for word in words if word in first]
    assert known(string_table(words[:count]), []) == []


def test_strings_of_each_length_stay_apart_from_those_that_differ_in_one_byte():
    texts = ["k" * length for length in [*range(42), 255, 256, 65_535, 65_536]]
    others = [text[:at] + mark + text[at + 1 :] for text in texts[:42] for at in range(len(text) + 1) for mark in "j\0"]
    index = TextIndex(string_table(texts))
    assert index.find(others + texts).tolist() == [-1] * len(others) + list(range(len(texts)))
    for prefix in texts[1:20]:
        assert index.known(joined([*texts[:20], "j"], prefix)).tolist() == [len(prefix) + at for at in range(20)]


def test_a_long_string_is_not_found_by_its_hash_alone():
    index = TextIndex(string_table(texts := ["x" * 12, "y" * 16, "z" * 37]))
    packed = index.strings()[0].base
    for at in range(len("".join(texts))):
        packed[at] += 1
        assert index.known(texts).tolist() == [row for row, text in enumerate(texts) if text[0] != "".join(texts)[at]]
        packed[at] -= 1


def test_any_number_of_keys_of_any_class_of_text():
    index = TextIndex(string_table(["a", "b"]))
    for count in (15, 16, 65_535, 65_536):
        assert index.known(["c"] * (count - 2) + [np.str_("b"), "a"]).tolist() == [1, 0]


def test_strings_are_read_without_their_prefix():
    index = TextIndex(string_table([f"7={text}" for text in AWKWARD]))
    rows = np.arange(len(AWKWARD), dtype=np.int32)
    assert index.read(rows, 2) == [index.read(row, 2)[0] for row in rows[:, None]] == AWKWARD
    assert index.read(rows[:0], 2) == []


def test_a_value_is_found_in_either_spelling():
    table = value_table(*(pa.array(texts, pa.large_string()) for texts in (["", "", ""], ["a", "\u00e9", "b"])))
    assert known(table, ["e\u0301", "b", "e", "\u00e9"]) == [1, 2, 1]
