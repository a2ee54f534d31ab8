"""The scripted request codec: from a request's text to integers. `runtime/encoding` is its fast form."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from silvergrace import limits
from silvergrace.errors import InputError
from silvergrace.layers.codec.constraints import ConstraintEncoder
from silvergrace.layers.codec.custom_tokenizer import CustomTokenizer
from silvergrace.layers.codec.features import UserFeatures
from silvergrace.layers.codec.fields import check_fields, field_name, reserved_fields
from silvergrace.layers.codec.filter_rules import column_prefix
from silvergrace.layers.codec.owners import check_owner_column, excluding, owner_fields
from silvergrace.layers.codec.plan import Abilities, check_name, plan, quoted, wanted_cap
from silvergrace.layers.codec.prompt import PromptEncoder
from silvergrace.layers.codec.strings import StringTable, found_only
from silvergrace.layers.codec.user_keys import split_values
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
    estimates: bool
    has_candidates: bool
    vector: Tensor | None
    history: list[int]
    features: list[int]
    tokens: list[int]
    exclude: list[int]
    candidates: list[int]
    values: list[int]
    number_slots: list[int]
    numbers: list[float]
    filter: list[int]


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
    estimates: list[str] = []  # noqa: RUF012 - `relevance` and the tasks, in a model that learned from events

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
        candidates: list[str] | None = None,
        fields: list[str] | None = None,
        exclude_campaigns: list[str] | None = None,
        exclude_advertisers: list[str] | None = None,
    ) -> Encoded:
        if not checks.is_seconds(time):
            raise InputError(
                "field time: expected Unix seconds, such as 1772366400. "
                "Convert milliseconds, a finer unit or a date's digits to seconds."
            )
        facts: tuple[bool, int, float] | None = None
        if vector is not None:
            facts = vector.dim() == 1, vector.numel(), float(vector.abs().max()) if vector.numel() > 0 else 0.0
        decode, search, rank = plan(self.abilities(), k, mode, facts, rank, prompt_ids is not None)
        most, column = 0, 0
        if cap is not None and len(cap) > 0:
            most, name = wanted_cap(cap, k)
            column = self.constraints.compiler.single_valued(name)
        if self.prompt is not None:
            if prompt_ids is not None:
                self.prompt.template.check(prompt_ids)
        estimates = False
        if fields is not None:
            checks.check_field_count(len(fields))
            for written in fields:
                check_name(written, "fields")
                if field_name(written) in reserved_fields()[1:]:
                    raise InputError(f"field fields: torch alone cannot read {quoted(written)}. Use silvergrace.load.")
            estimates = check_fields(fields, self.constraints.compiler.names, self.estimates, rank, False)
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
            if decode:
                tokens += self.prompt(known, prompt_ids)
        excluded = found_only(rows[len(history) :])
        listed: list[int] = []
        if candidates is not None:
            listed = found_only(self.ids.find(_ids(candidates, "candidates")))
        program = self._without_owners(constraint.filter, [exclude_campaigns, exclude_advertisers])
        return Encoded(
            k, decode, search, rank, most, column, estimates, candidates is not None, vector, newest, features, tokens,
            excluded, listed, constraint.values, constraint.number_slots, constraint.numbers, program,
        )  # fmt: skip

    def _without_owners(self, program: list[int], owners: list[list[str] | None]) -> list[int]:
        for (field, name), ids in zip(owner_fields(), owners):
            if ids is not None and len(ids) > 0:
                keys, names = _ids(ids, field), self.constraints.compiler.names
                check_owner_column(field, name, names)
                column = names.index(name)
                prefix, first = column_prefix(column), int(self.constraints.compiler.columns[column, 0])
                values = found_only(self.constraints.compiler.values.find([prefix + key for key in keys]))
                program = excluding(program, column, [value - first for value in values])
        return program

    def tokens(self, history: list[str], user: dict[str, list[str]]) -> list[int]:
        """The tokens of a custom encoder, and then those of a custom ranker."""
        tokens: list[int] = []
        if self.own_encoder is not None:
            tokens += self.own_encoder(history, user)
        if self.own_ranker is not None:
            tokens += self.own_ranker(history, user)
        return tokens

    def abilities(self) -> Abilities:
        return Abilities(
            self.max_k,
            self.width,
            self.features is not None,
            self.own_encoder is not None,
            self.own_ranker is not None,
            self.prompt is not None,
            self.valued,
            self.searchable,
        )


def _trimmed(texts: list[str], field: str) -> list[str]:
    for text in texts:
        if is_longer(text, limits.MAX_TEXT):
            raise InputError(checks.long_text(quoted(text), field))
    return [trim(text) for text in texts]


def _ids(ids: list[str], field: str) -> list[str]:
    checks.check_id_count(len(ids), field)
    return _trimmed(ids, field)


def _attributes(user: dict[str, list[str]]) -> dict[str, list[str]]:
    """The user, with names folded and values trimmed."""
    checks.check_value_count(sum([max(len(values), 1) for values in user.values()]))
    attributes: dict[str, list[str]] = {}
    for name, values in user.items():
        check_name(name, "user")
        folded = fold(name)
        if folded in attributes:
            first = list(user.keys())[list(attributes.keys()).index(folded)]
            raise InputError(checks.repeated_name(quoted(first), quoted(name)))
        for value in values:
            if len(value) > limits.MAX_TEXT or value.find("[") >= 0 or value.find("{") >= 0:  # `show` is slow
                field = "user." + show(name)
                checks.refuse_list(_trimmed([value], field)[0], field)
        attributes[folded] = [trim(value) for value in values]
    return attributes
