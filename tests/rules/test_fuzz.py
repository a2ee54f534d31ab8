import unicodedata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from silvergrace.config import Config
from silvergrace.rules.clauses import read_clauses
from silvergrace.rules.interpreter import passes
from silvergrace.rules.lexer import scan, tokenize
from silvergrace.rules.parser import parse
from silvergrace.rules.schema import parse_targeting
from tests.catalogs import Catalog, make_items
from tests.fuzzing import RULES, SURROGATES, damaged, fuzz, outcome
from tests.random_rules import POOLS, TYPED, TYPES, as_keys, random_user


@fuzz(150)
@given(RULES, st.sampled_from([None, TYPES]))
def test_both_parsers_give_one_rule_or_one_message(scripted, text, kinds):
    text = unicodedata.normalize("NFC", text)
    assert [*scan(text, len(text)), ""] == tokenize(text)
    expected = outcome(parse, text, kinds)
    if isinstance(expected, str):
        with pytest.raises(torch.jit.Error) as caught:
            scripted(text, kinds)
        assert str(caught.value).endswith(f"InputError: {expected}\n")
    else:
        assert scripted(text, kinds) == expected


@fuzz(25)
@given(damaged(RULES.map(tokenize), SURROGATES))
def test_half_a_surrogate_pair_is_no_fault(text):
    if not isinstance(outcome(parse, text), str):
        outcome(parse_targeting, text, {"age": "number", "codes": "boolean", "zip": "text"} | TYPES)


@fuzz(8)
@given(st.lists(RULES, min_size=8, max_size=8), st.randoms(use_true_random=True))
def test_what_parses_is_compiled_and_explained_as_it_is_interpreted(texts, rng):
    for kinds, pools in [({}, POOLS | TYPED), (TYPES, TYPED)]:
        sound = [text for text in texts if text.strip() and not isinstance(outcome(parse_targeting, text, kinds), str)]
        sound, users = ["TRUE", *sound], [random_user(rng, pools) for _ in range(4)]
        catalog = Catalog(make_items(sound), config=Config(user_attributes=kinds))
        for user, found in zip(users, catalog.eligible([{"user": user} for user in users])):
            keys = as_keys(user)
            assert found == [at for at, text in enumerate(sound) if passes(parse(text, kinds), keys)]
            assert found == [at for at, text in enumerate(sound) if read_clauses(text, kinds).verdict(keys)]
