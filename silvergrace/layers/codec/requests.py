"""The scripted request codec: from a request's text to integers. `runtime/encoding` is its fast form."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from silvergrace import limits
from silvergrace.errors import InputError
from silvergrace.layers.codec.constraints import ConstraintEncoder
from silvergrace.layers.codec.custom_tokenizer import CustomTokenizer
from silvergrace.layers.codec.features import UserFeatures
from silvergrace.layers.codec.prompt import PromptEncoder
from silvergrace.layers.codec.strings import StringTable, found_only
from silvergrace.layers.dataclass_layer import dataclass_layer
from silvergrace.request import checks
from silvergrace.rules.characters import is_longer, trim
from silvergrace.rules.messages import show
from silvergrace.rules.schema import check_user
from silvergrace.rules.values import fold


class Encoded(NamedTuple):
    """One row of a `Batch`, unpadded."""

    k: int
    decode: bool
    search: bool
    rank: bool
    cap: int  # 0 for none
    cap_column: int
    vector: Tensor | None
    history: list[int]
    features: list[int]
    tokens: list[int]
    exclude: list[int]
    values: list[int]
    number_slots: list[int]
    numbers: list[float]
    filter: list[int]


def largest_element() -> int:
    """The limit on a vector's elements, within which no dot product overflows float32."""
    return 1_000_000_000_000_000  # as a float, this constant is saved in a form that does not load


@dataclass_layer
class Codec(nn.Module):
    """Checks a request and encodes it, on the host."""

    ids: StringTable  # gives each item's row
    constraints: ConstraintEncoder
    features: UserFeatures | None  # a catalog of vectors alone has none, as it has no encoder
    width: int
    max_history: int
    max_k: int
    own_encoder: CustomTokenizer | None = None
    own_ranker: CustomTokenizer | None = None
    declared: dict[str, str] = {}  # noqa: RUF012 - the config's `user_attributes`
    marks: dict[str, str] = {}  # noqa: RUF012 - where its `columns.lists` splits a user's values
    former_ids: StringTable | None = None  # gives each former item's row, counted from the end of `ids`
    valued: bool = False  # whether the model has a value formula
    prompt: PromptEncoder | None = None  # for a pretrained decoder
    searchable: bool = True  # false where such a decoder came without vectors

    def forward(
        self,
        history: list[str],
        user: dict[str, list[str]],
        k: int,
        mode: str,
        time: float,
        filter: str | None,
        exclude: list[str] | None,
        vector: Tensor | None,
        rank: bool,
        cap: dict[str, int] | None = None,
        prompt_ids: list[int] | None = None,
    ) -> Encoded:
        if not checks.is_seconds(time):
            raise InputError(
                "field time: expected Unix seconds, such as 1772366400. "
                "Convert milliseconds, a finer unit or a date's digits to seconds."
            )
        plan = self.plan(k, mode, vector, rank, cap)
        self.check_prompt(prompt_ids)
        if exclude is None:
            exclude = torch.jit.annotate(list[str], [])
        history, exclude = _ids(history, "history"), _ids(exclude, "exclude")
        attributes = split_values(_attributes(user), self.marks)
        check_user(attributes, self.declared)

        features: list[int] = []
        if self.features is not None:
            features = self.features.encode(attributes)

        rows = self.ids.find(history + exclude)
        if self.former_ids is not None:
            if -1 in rows[: len(history)]:
                for place, row in enumerate(self.former_ids.find(history)):
                    if row >= 0:
                        rows[place] = self.ids.size() + row
        known = found_only(rows[: len(history)])
        constraint = self.constraints.encode(attributes, time, "" if filter is None else filter)
        newest, tokens = known[max(len(known) - self.max_history, 0) :], self.tokens(history, attributes)
        if self.prompt is not None:
            if plan[1]:
                tokens += self.prompt(known, prompt_ids)
        return Encoded(*plan, newest, features, tokens, found_only(rows[len(history) :]), *constraint)

    def tokens(self, history: list[str], user: dict[str, list[str]]) -> list[int]:
        """The tokens of a custom encoder, and then those of a custom ranker."""
        tokens: list[int] = []
        if self.own_encoder is not None:
            tokens += self.own_encoder(history, user)
        if self.own_ranker is not None:
            tokens += self.own_ranker(history, user)
        return tokens

    def check_prompt(self, ids: list[int] | None) -> None:
        if ids is not None:
            if self.prompt is None:
                raise InputError("field prompt_ids: this model was published without --decoder, so it reads no prompt.")
            else:
                self.prompt.template.check(ids)

    def plan(
        self, k: int, mode: str, vector: Tensor | None, rank: bool, cap: dict[str, int] | None
    ) -> tuple[int, bool, bool, bool, int, int, Tensor | None]:
        """The fields of `Encoded` before `history`, for both codecs. Raises InputError for what the model cannot do."""
        if k < 1 or k > self.max_k:
            raise InputError(checks.bad_k(str(k), self.max_k))
        if mode not in checks.modes():
            raise InputError(checks.bad_mode(_quoted(mode), f"Choose from: {', '.join(checks.modes())}."))
        if vector is not None:
            self._check_vector(vector)
        ranks = self.features is not None or self.own_ranker is not None or self.valued
        if self.features is not None and self.own_encoder is None:
            checks.check_rank(rank, mode)
        elif self.prompt is not None:
            mode = self._mode_without_towers(mode, vector is not None or self.own_encoder is not None, rank)
            checks.check_rank(rank, mode)
            rank = rank and ranks
        else:
            if mode == "generative" and self.own_encoder is not None:
                raise InputError('field mode: this model has your own encoder, and so no decoder of ours. Use "ann".')
            if mode == "generative":
                raise InputError(
                    'field mode: this model was published without events, so it has no decoder. Use "ann".'
                )
            if vector is None and self.own_encoder is None:
                raise InputError("field vector: this model was published without events, so a request must carry one.")
            mode, rank = "ann", rank and ranks
        most, column = 0, 0
        if cap is not None and len(cap) > 0:
            most, name = self.wanted_cap(cap, k)
            column = self.constraints.compiler.single_valued(name)
        return k, mode != "ann", mode != "generative", rank, most, column, vector

    def wanted_cap(self, cap: dict[str, int] | None, k: int) -> tuple[int, str]:
        """The most results for one value, or 0 where that cannot bind, and the column's folded name."""
        if cap is None or len(cap) == 0:
            return 0, ""
        checks.check_cap_count(len(cap))
        name = sorted(cap.keys()).pop()
        _check_name(name, "cap")
        most = cap[name]
        if most < 1:
            raise InputError(f"field cap: expected at least 1 result for each value, not {most}.")
        return most if most < k else 0, fold(name)

    def _mode_without_towers(self, mode: str, has_query: bool, rank: bool) -> str:
        """The mode that answers where a pretrained decoder was published without our towers."""
        if has_query:
            return mode
        if mode == "ann" and not self.searchable:
            raise InputError('field mode: this model has a decoder and no vectors to search. Use "generative".')
        if mode == "ann":
            raise InputError('field vector: this model has no user encoder, so a request in "ann" must carry one.')
        if rank and self.valued and self.searchable and self.own_ranker is None:
            raise InputError(
                "field vector: the score in value.formula is a dot product, and this model has no user encoder. "
                'Send a vector, or "rank": false.'
            )
        return "generative"

    def _check_vector(self, vector: Tensor) -> None:
        if not self.searchable:
            raise InputError("field vector: this model has a decoder and no vectors to search. Leave it out.")
        if vector.dim() != 1 or vector.size(0) != self.width:
            raise InputError(f"field vector: expected a flat list of {self.width} numbers, not {vector.numel()}.")
        if not float(vector.abs().max()) <= largest_element():
            raise InputError("field vector: every element must be a number between -1e15 and 1e15.")


def _quoted(text: str) -> str:
    return "''" if text == "" else f"'{show(text)}'"


def _trimmed(texts: list[str], field: str) -> list[str]:
    for text in texts:
        if is_longer(text, limits.MAX_TEXT):
            raise InputError(checks.long_text(_quoted(text), field))
    return [trim(text) for text in texts]


def _ids(ids: list[str], field: str) -> list[str]:
    checks.check_id_count(len(ids), field)
    return _trimmed(ids, field)


def _check_name(name: str, field: str) -> None:
    if is_longer(name, limits.MAX_NAME):
        raise InputError(checks.bad_name(_quoted(name), field))


def _attributes(user: dict[str, list[str]]) -> dict[str, list[str]]:
    """The user, with names folded and values trimmed."""
    checks.check_value_count(sum([max(len(values), 1) for values in user.values()]))
    attributes: dict[str, list[str]] = {}
    for name, values in user.items():
        _check_name(name, "user")
        folded = fold(name)
        if folded in attributes:
            first = list(user.keys())[list(attributes.keys()).index(folded)]
            raise InputError(checks.repeated_name(_quoted(first), _quoted(name)))
        for value in values:
            if len(value) > limits.MAX_TEXT or value.find("[") >= 0 or value.find("{") >= 0:  # `show` is slow
                field = "user." + show(name)
                checks.refuse_list(_trimmed([value], field)[0], field)
        attributes[folded] = [trim(value) for value in values]
    return attributes


def split_values(user: dict[str, list[str]], marks: dict[str, str]) -> dict[str, list[str]]:
    """The user, with each attribute that has a mark split at it, as in a table."""
    for name, mark in marks.items():
        if name in user:
            joined = mark.join(user[name])
            others = sum([len(values) for values in user.values()]) - len(user[name])
            checks.check_value_count(others + joined.count(mark) + 1)
            pieces: list[str] = []
            for value in user[name]:
                for piece in value.split(mark):
                    if trim(piece) != "":
                        pieces.append(trim(piece))
            user = user.copy()
            user[name] = pieces
    return user
