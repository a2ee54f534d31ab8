"""Seeded random rules and users, and a three-valued evaluator that shares no code with the package.

    rng = random.Random(0)
    rule, user = random_rule(rng), random_user(rng)
    verdict(rule, user)  # True, False or None; `rule.text` is what the parser gets

Each attribute keeps one type, so a list of users is also a table of items for testing filters.
`TYPED` has pools for a config that declares `TYPES`.
"""

import math
import operator
import random
import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal

SINGLE = {
    "age": [-3, 0, 17, 18, 21, 35, 36],
    "score": [-0.5, 0.0, 1e-7, 0.1, 7.0, 20.5, 1772366400.0, 1772366401.0],
    "account": [7, 2**53, 2**53 + 1, 2**63 - 1],
    "country": ["US", "us", "CA", "Z\u00fcrich", "Zu\u0308rich", "Men's", 'say "hi"', "A AND B", "\u6771\u4eac"],
    "zip": ["94043", "02134", "2134", "007", "7", "7.0", "-0.5", "abc", "0x20", "1e3"],
    "premium": [True, False],
    "home town": ["Oslo", "true", "NULL"],
}
LISTS = {
    "interests": ["golf", "wine", "caf\u00e9", "chess", "7"],
    "segments": [1, 2, 18, 21, 40],
    "codes": ["5", "21", "36.5", "x"],
}
POOLS = SINGLE | LISTS
PLACES = [
    *[[48.8566, 2.3522], [48.86, 2.36], [48.9, 2.3], [2.3522, 48.8566], [-48.8566, -177.6478], [5, 5], [0, 0]],
    *[[-16.8, 179.999], [-16.8, -179.999], [-16.8, 180], [-16.8, -180], [90, 0], [90, 120], [89.99, -60], [-90, 7]],
]
NO_PLACES = [[], [5], 5, [5, 5, 5], [91, 0], [0, 180.5]]
VERSIONS = [
    *["4.9", "4.10", "4.10.0", "v4.10", "4.1", "4", 4, "04.010", "4.10.0.0.0.1", "10", "0", "4.10+77", "4.10-beta"],
    *["4.10-BETA.2", "4.10-beta10", "4.10-rc.1", "4.10-7", "120.0.6099.109", f"1.{2**70}", f"1.{2**70 + 1}"],
]
WORDS = [
    *["Paris", "PARIS", "paris", "Stra\u00dfe", "STRASSE", "\u00c9cole", "e\u0301cole", "ecole", "\u0130z", "iz", "IZ"],
    *["\u03a3\u039f\u03a6\u039f\u03a3", "\u03c3\u03bf\u03c6\u03bf\u03c2", "\uc11c\uc6b8", "\u212a", "k", 7, True],
]
TYPES = {"app": "version", "plugins": "version", "city": "caseless", "brands": "caseless"}
TYPES |= {"home": "number", "work": "text", "age": "number"}
TYPED = {"app": VERSIONS, "plugins": VERSIONS, "city": WORDS, "brands": WORDS, "age": SINGLE["age"]}
TYPED |= {"home": PLACES + NO_PLACES, "work": [*PLACES, ["a", "b"], "here"]}
_SEVERAL = {*LISTS, "plugins", "brands"}
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
MIRRORS = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
BINDING = {"or": 0, "and": 1, "not": 2}


@dataclass(frozen=True)
class Node:
    text: str
    kind: str  # and, or, not, constant, null, in, between, distance, or one of ORDERS
    parts: tuple = ()  # nodes under and, or and not; otherwise values
    attribute: str = ""


def key(value) -> str:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    if isinstance(value, bool):
        return str(value).lower()
    return f"{Decimal(str(value)).normalize():f}"


def magnitude(value) -> float | None:
    return float(key(value)) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", key(value)) else None


def kilometres(one, other) -> float:
    """The great circle between two places, by Vincenty's formula for a sphere."""
    a, b, east = math.radians(one[0]), math.radians(other[0]), math.radians(one[1] - other[1])
    north = math.cos(a) * math.sin(b) - math.sin(a) * math.cos(b) * math.cos(east)
    along = math.sin(a) * math.sin(b) + math.cos(a) * math.cos(b) * math.cos(east)
    return 6371.0088 * math.atan2(math.hypot(math.cos(b) * math.sin(east), north), along)


def precedence(value) -> tuple:
    release, _, label = key(value).lower().removeprefix("v").partition("+")[0].partition("-")
    numbers = [int(part) for part in release.split(".")]
    runs = [(0, int(run)) if run.isdigit() else (1, run) for run in re.findall(r"\d+|[a-z]+", label)]
    return numbers + [0] * (9 - len(numbers)), not label, runs


def _without_case(value) -> str:
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", key(value)).casefold())


def as_keys(user: dict) -> dict[str, list[str]]:
    """A user in the form that `passes` and `recommend` take."""
    lists = {name: value if isinstance(value, list) else [value] for name, value in user.items() if value is not None}
    return {name.lower(): [key(value) for value in values] for name, values in lists.items()}


def _any(verdicts) -> bool | None:
    verdicts = list(verdicts)
    return True if True in verdicts else None if None in verdicts else False


def _not(value: bool | None) -> bool | None:
    return None if value is None else not value


def _element(node: Node, value) -> bool | None:
    kind = TYPES.get(node.attribute)
    same, size = {"version": precedence, "caseless": _without_case}.get(kind, key), _size_of(node.attribute)
    if node.kind == "in":
        return same(value) in map(same, node.parts)
    if size(value) is None:
        return None
    if node.kind == "between":
        return size(node.parts[0]) <= size(value) <= size(node.parts[1])
    return ORDERS[node.kind](size(value), size(node.parts[0]))


def _size_of(attribute: str):
    return precedence if TYPES.get(attribute) == "version" else magnitude


def _distance(node: Node, value) -> bool | None:
    place = list(map(magnitude, value)) if isinstance(value, list) else []
    if len(place) != 2 or None in place or abs(place[0]) > 90 or abs(place[1]) > 180:
        return None
    centre, sign, km = node.parts
    return ORDERS[sign](round(kilometres(place, centre), 6), km)


def verdict(node: Node, user: dict) -> bool | None:
    """SQL's verdict on a user given as in a request, with lower-case names. Only True passes."""
    if node.kind == "or":
        return _any(verdict(part, user) for part in node.parts)
    if node.kind == "and":
        return _not(_any(_not(verdict(part, user)) for part in node.parts))
    if node.kind == "not":
        return _not(verdict(node.parts[0], user))
    if node.kind == "constant":
        return node.parts[0]
    value = user.get(node.attribute)
    if node.kind == "null":
        return value is None
    if value is None:
        return None
    if node.kind == "distance":
        return _distance(node, value)
    return _any(_element(node, element) for element in (value if isinstance(value, list) else [value]))


def random_user(rng: random.Random, pools: dict = POOLS) -> dict:
    """Some attributes are missing, some null, and some lists empty."""
    user = {}
    for name, pool in pools.items():
        roll = rng.random()
        if roll < 0.1:
            user[name] = None
        elif roll < 0.9:
            user[name] = rng.sample(pool, rng.randint(0, 3)) if name in _SEVERAL else rng.choice(pool)
    return user


def _any_case(rng: random.Random, word: str) -> str:
    return rng.choice([word, word, word.lower(), word.upper(), word.title()])


def _literal(rng: random.Random, value, sql: bool) -> str:
    if isinstance(value, bool):
        return _any_case(rng, str(value))
    if isinstance(value, str):
        quote = "'" if sql else rng.choice("''\"")
        return quote + value.replace(quote, quote * 2) + quote
    if sql:
        return repr(value)
    return rng.choice([repr(value), key(value), f"'{key(value)}'", f"{Decimal(str(value)):e}"])


def _random_distance(rng: random.Random, name: str, attribute: str) -> Node:
    """Its border is usually a metre from some place. None is within half a metre of one, where either is right."""
    centre, sign = rng.choice(PLACES), rng.choice(list(ORDERS))
    distances = [round(kilometres(centre, place), 6) for place in PLACES]
    km = round(rng.choice(distances) + rng.choice([-0.001, 0.001, 3]), 6)
    if km < 0 or rng.random() < 0.1 or any(abs(km - one) < 0.0005 for one in distances):
        km = rng.choice([0, 1, 15_000, 30_000])
    words = [f"{_any_case(rng, 'DISTANCE')}({name}, {centre[0]},{centre[1]})", sign, str(km)]
    if rng.random() < 0.2:
        words = [words[2], MIRRORS[sign], words[0]]
    return Node(rng.choice([" ", ""]).join(words), "distance", (centre, sign, km), attribute)


def _random_test(rng: random.Random, pools: dict, sql: bool) -> Node:
    attribute = rng.choice(list(pools))
    name = _any_case(rng, attribute)
    name = f"`{name}`" if " " in name or rng.random() < 0.1 else name
    if attribute in ("home", "work"):
        return _random_distance(rng, name, attribute)
    size, sql = _size_of(attribute), sql or pools is TYPED
    values = pools[attribute] if sql else pools[attribute] + rng.choice(list(pools.values()))[:2]
    bounds = [value for value in values if TYPES.get(attribute) != "caseless" and size(value) is not None]
    form = rng.choice(["=", "=", "in", "in", "null"] + (["order", "order", "between"] if bounds else []))
    negated = form != "order" and rng.random() < 0.35
    maybe_not = _any_case(rng, "NOT ") if negated else ""
    if form == "null":
        kind, parts, text = "null", [], f"{name} {_any_case(rng, 'IS')} {maybe_not}{_any_case(rng, 'NULL')}"
    elif form == "in":
        kind, parts = "in", rng.choices(values, k=rng.randint(1, 4))
        opener, closer = "()" if sql else rng.choice(["()", "[]"])
        listed = ", ".join(_literal(rng, value, sql) for value in parts)
        text = f"{name} {maybe_not}{_any_case(rng, 'IN')} {opener}{listed}{closer}"
    elif form == "between":
        kind, parts = "between", sorted(rng.choices(bounds, k=2), key=size)
        text = f"{name} {maybe_not}BETWEEN {_literal(rng, parts[0], sql)} AND {_literal(rng, parts[1], sql)}"
    else:
        sign = rng.choice(list(ORDERS) if form == "order" else ["!=", "<>"] if negated else ["=", "=="])
        kind, parts = (sign, [rng.choice(bounds)]) if form == "order" else ("in", [rng.choice(values)])
        words = [name, sign, _literal(rng, parts[0], sql)]
        if rng.random() < 0.2:
            words = [words[2], MIRRORS.get(sign, sign), name]
        text = rng.choice([" ", " ", ""]).join(words)
    node = Node(text, kind, tuple(parts), attribute)
    return Node(text, "not", (node,)) if negated else node


def random_rule(rng: random.Random, depth: int = 3, pools: dict = POOLS, sql: bool = False) -> Node:
    """With `sql`, the text is standard SQL and each attribute meets only values from its own pool."""
    roll = rng.random()
    if roll < 0.02:
        value = rng.random() < 0.5
        return Node(_any_case(rng, str(value)), "constant", (value,))
    if depth == 0 or roll < 0.25:
        return _random_test(rng, pools, sql)
    kind = rng.choice(["and", "or", "or", "not"])
    parts = tuple(random_rule(rng, depth - 1, pools, sql) for _ in range(1 if kind == "not" else rng.randint(2, 3)))
    # Parentheses are mostly left out where precedence allows it.
    texts = [
        f"({part.text})" if BINDING.get(part.kind, 3) < BINDING[kind] or rng.random() < 0.15 else part.text
        for part in parts
    ]
    word = _any_case(rng, kind.upper())
    return Node(f"{word} {texts[0]}" if kind == "not" else f" {word} ".join(texts), kind, parts)
