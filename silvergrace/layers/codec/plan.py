"""What a model does for a request: the rules that depend on the model, for both codecs."""

from typing import NamedTuple

from silvergrace import limits
from silvergrace.errors import InputError
from silvergrace.request import checks
from silvergrace.rules.characters import is_longer
from silvergrace.rules.messages import show
from silvergrace.rules.values import fold


class Abilities(NamedTuple):
    """The sizes of a `Codec`, and which of its parts it has."""

    max_k: int
    width: int
    features: bool
    own_encoder: bool
    own_ranker: bool
    prompt: bool
    valued: bool
    searchable: bool


def largest_element() -> int:
    """The limit on a vector's elements, within which no dot product overflows float32."""
    return 1_000_000_000_000_000  # as a float, this constant is saved in a form that does not load


def cap_scale() -> int:
    """How many times the usual candidates a request with a cap gets, to make up for those that it removes."""
    return 4


def plan(
    model: Abilities, k: int, mode: str, vector: tuple[bool, int, float] | None, rank: bool, has_prompt: bool
) -> tuple[bool, bool, bool]:
    """Whether to decode, to search and to rank. Raises InputError for what the model cannot do.

    `vector` says of the request's whether it is flat, how many elements it has, and their greatest magnitude.
    """
    if k < 1 or k > model.max_k:
        raise InputError(checks.bad_k(str(k), model.max_k))
    if mode not in checks.modes():
        raise InputError(checks.bad_mode(quoted(mode), f"Choose from: {', '.join(checks.modes())}."))
    if vector is not None:
        _check_vector(model, vector)
    ranks = model.features or model.own_ranker or model.valued
    if model.features and not model.own_encoder:
        checks.check_rank(rank, mode)
    elif model.prompt:
        mode = _mode_without_towers(model, mode, vector is not None or model.own_encoder, rank)
        checks.check_rank(rank, mode)
        rank = rank and ranks
    else:
        if mode == "generative" and model.own_encoder:
            raise InputError('field mode: this model has your own encoder, and so no decoder of ours. Use "ann".')
        if mode == "generative":
            raise InputError('field mode: this model was published without events, so it has no decoder. Use "ann".')
        if vector is None and not model.own_encoder:
            raise InputError("field vector: this model was published without events, so a request must carry one.")
        mode, rank = "ann", rank and ranks
    if has_prompt and not model.prompt:
        raise InputError("field prompt_ids: this model was published without --decoder, so it reads no prompt.")
    return mode != "ann", mode != "generative", rank


def wanted_cap(cap: dict[str, int] | None, k: int) -> tuple[int, str]:
    """The most results for one value, or 0 where that cannot bind, and the column's folded name."""
    if cap is None or len(cap) == 0:
        return 0, ""
    checks.check_cap_count(len(cap))
    name = sorted(cap.keys()).pop()
    check_name(name, "cap")
    most = cap[name]
    if most < 1:
        raise InputError(f"field cap: expected at least 1 result for each value, not {most}.")
    return most if most < k else 0, fold(name)


def quoted(text: str) -> str:
    return "''" if text == "" else f"'{show(text)}'"


def check_name(name: str, field: str) -> None:
    if is_longer(name, limits.MAX_NAME):
        raise InputError(checks.bad_name(quoted(name), field))


def _mode_without_towers(model: Abilities, mode: str, has_query: bool, rank: bool) -> str:
    """The mode that answers where a pretrained decoder was published without our towers."""
    if has_query:
        return mode
    if mode == "ann" and not model.searchable:
        raise InputError('field mode: this model has a decoder and no vectors to search. Use "generative".')
    if mode == "ann":
        raise InputError('field vector: this model has no user encoder, so a request in "ann" must carry one.')
    if rank and model.valued and model.searchable and not model.own_ranker:
        raise InputError(
            "field vector: the score in value.formula is a dot product, and this model has no user encoder. "
            'Send a vector, or "rank": false.'
        )
    return "generative"


def _check_vector(model: Abilities, vector: tuple[bool, int, float]) -> None:
    is_flat, size, largest = vector
    if not model.searchable:
        raise InputError("field vector: this model has a decoder and no vectors to search. Leave it out.")
    if not is_flat or size != model.width:
        raise InputError(f"field vector: expected a flat list of {model.width} numbers, not {size}.")
    if not largest <= largest_element():
        raise InputError("field vector: every element must be a number between -1e15 and 1e15.")
