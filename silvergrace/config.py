"""Every setting of a publish, with its default. A TOML file has one table for each section."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from silvergrace.catalog.column_names import OWNERS, RESERVED, column_name
from silvergrace.catalog.settings import Columns, TypedColumns, by_our_names
from silvergrace.errors import InputError
from silvergrace.layers.ranking.tasks import ESTIMATES
from silvergrace.limits import MAX_WIDTH
from silvergrace.rules.formula import parse_formula
from silvergrace.rules.values import fold
from silvergrace.text.messages import shown

MAX_LEVELS = 8
MAX_CODES = 16_384
MAX_BRANCHES = 1024
MAX_TASKS = 16
MAX_CONTENT_COLUMNS = 64
DEFAULT_BEAM = 256
MAX_HALF_LIVES = 4
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}

Positive = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Dropout = Annotated[float, Meta(ge=0, lt=1)]
Codes = Annotated[int, Meta(ge=2, le=MAX_CODES)]
Width = Annotated[int, Meta(ge=1, le=MAX_WIDTH)]
Layers = Annotated[int, Meta(ge=1, le=64)]
AttributeType = Literal["text", "number", "boolean", "version", "caseless"]


@dataclass(frozen=True)
class ContentConfig:
    """Content vectors: from `model` if one is named, else the `embedding` column, else the text, else the events."""

    model: Annotated[str, Meta(min_length=1)] | None = None  # a sentence-transformers model: its name, or its folder
    width: Width = 128  # at most, of vectors made by SVD from text or events, and of the attributes' beside them
    columns: tuple[str, ...] = ()  # attributes of the items that are read too

    def __post_init__(self) -> None:
        names = self.column_names()
        if len(names) > MAX_CONTENT_COLUMNS or len(set(names)) < len(names):
            raise InputError(f"columns must name at most {MAX_CONTENT_COLUMNS} attributes, and each once.")
        if reserved := [name for name in names if name in RESERVED]:
            raise InputError(
                f"columns names attributes, and {reserved[0]} is not one. Leave it out: a title, a text or an "
                "embedding is read anyway."
            )

    def column_names(self) -> list[str]:
        return list(map(column_name, self.columns))


@dataclass(frozen=True)
class SidConfig:
    """How k-means makes Semantic IDs, for a catalog without a `sid` column."""

    method: Literal["residual", "hierarchical"] = "residual"
    levels: Annotated[int, Meta(ge=1, le=MAX_LEVELS)] = 3
    codes: Codes = 256  # at each level of residual k-means; a small catalog gets fewer
    branches: tuple[Codes, ...] | None = None  # of a node at each level of the hierarchy; by default, by catalog size

    def __post_init__(self) -> None:
        if self.branches is None:
            return
        if self.method != "hierarchical":
            raise InputError('branches are for method = "hierarchical". Set that, or leave them out.')
        if len(self.branches) != self.levels:
            raise InputError(f"branches has {len(self.branches)} entries, but levels is {self.levels}. Change one.")
        if max(self.branches[1:], default=0) > MAX_BRANCHES:
            raise InputError(f"below the first level, a node has at most {MAX_BRANCHES:,} branches. Add a level.")


@dataclass(frozen=True)
class EncoderConfig:
    """The shape of the user encoder."""

    width: Width = 128  # of the encoder's states and of the retrieval vectors
    layers: Layers = 2
    heads: Positive = 4
    max_history: Annotated[int, Meta(ge=1, le=1024)] = 30  # the newest this many items of a history are read

    def __post_init__(self) -> None:
        _check_heads("encoder", self.width, self.heads)


@dataclass(frozen=True)
class DecoderConfig:
    """The shape of the SID decoder, and how long it trains."""

    width: Width = 128
    layers: Layers = 2
    heads: Positive = 4
    feed_forward: Annotated[int, Meta(ge=1, le=32_768)] = 256
    epochs: Positive = 8  # at most

    def __post_init__(self) -> None:
        _check_heads("decoder", self.width, self.heads)


@dataclass(frozen=True)
class PromptConfig:
    """The text that a pretrained decoder is given for a history."""

    text: str = "{history}"  # the whole prompt, chat markers included
    separator: str = ""  # between items
    item: str = "{sid}"
    max_items: Annotated[int, Meta(ge=1, le=4096)] = 20  # the newest are kept

    def __post_init__(self) -> None:
        for key, place in {"text": "{history}", "item": "{sid}"}.items():
            if getattr(self, key).count(place) != 1:
                raise InputError(f"{key} must have {place} once, not {getattr(self, key).count(place)} times.")


@dataclass(frozen=True)
class CompressionConfig:
    """How the trained decoder is compressed. What is left out is "plain" and "none", or with `--from` as it was."""

    weights: Literal["plain", "fp8", "int4"] | None = None
    sparsity: Literal["none", "2:4", "adaptive"] | None = None
    recovery_epochs: Annotated[int, Meta(ge=0)] | None = None  # by default, more for a setting that does more harm
    max_recall_loss: Share = 0.05  # of the uncompressed decoder's validation Recall@10

    def __post_init__(self) -> None:
        if self.weights == "fp8" and self.prunes:
            raise InputError('FP8 products are dense, so sparsity would only cost recall. Set sparsity = "none".')

    @property
    def prunes(self) -> bool:
        return self.sparsity in ("2:4", "adaptive")

    @property
    def compresses(self) -> bool:
        return self.prunes or self.weights in ("fp8", "int4")


def _check_heads(section: str, width: int, heads: int) -> None:
    if heads < 1 or width % heads:
        raise InputError(f"{section}.width ({width}) must be a multiple of {section}.heads ({heads}). Change one.")


@dataclass(frozen=True)
class RankerConfig:
    """The early ranker and its task heads."""

    hidden: Annotated[int, Meta(ge=1, le=1024)] = 32  # units of the MLP that corrects the dense score
    epochs: Annotated[int, Meta(ge=0)] = 6  # with 0 the ranker's score is the dense score
    tasks: tuple[str, ...] = ()  # label columns of the events

    def __post_init__(self) -> None:
        names = [fold(task.strip()) for task in self.tasks]
        if len(names) > MAX_TASKS or len(set(names)) < len(names):
            raise InputError(f"tasks must name at most {MAX_TASKS} columns, and each once.")
        if taken := set(names) & set(ESTIMATES):
            raise InputError(f"a task cannot be called {min(taken)}, as formulas use that name. Rename the column.")


@dataclass(frozen=True)
class TrendConfig:
    """How recent events count towards an item's score."""

    half_lives: tuple[str, ...] | None = None  # such as "20m" and "4h". By default the log chooses; () is no trend.

    def __post_init__(self) -> None:
        if len(self.seconds()) > MAX_HALF_LIVES:
            raise InputError(f"half_lives takes at most {MAX_HALF_LIVES} durations.")

    def seconds(self) -> list[float]:
        """The distinct half-lives, ascending."""
        found = set()
        for text in self.half_lives or ():
            parts = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([a-z]+)", text.strip())
            if not parts or parts[2] not in _SECONDS or not float(parts[1]):
                raise InputError(
                    f'half_lives: {shown(text)} is no duration. Write one such as "90s", "20m", "4h" or "7d".'
                )
            found.add(float(parts[1]) * _SECONDS[parts[2]])
        return sorted(found)


@dataclass(frozen=True)
class ValueConfig:
    """What orders ranked results in place of the ranker's score. It is not learned, so `--from` can change it."""

    formula: str | None = None  # over the tasks and the items' numeric columns

    def __post_init__(self) -> None:
        if self.formula is not None:
            parse_formula(self.formula)


@dataclass(frozen=True)
class TrainingConfig:
    """How the item tower and the encoder are trained, together."""

    epochs: Positive = 25  # at most
    patience: Positive = 8  # epochs without a better validation score before training stops
    batch_events: Positive = 2048  # in one step; a small log gets smaller batches
    learning_rate: Annotated[float, Meta(gt=0, le=1)] = 2e-3  # the peak of one cycle
    input_dropout: Dropout = 0.5
    dropout: Dropout = 0.3
    negatives: Positive = 2048  # items drawn for each step's softmax, beside the batch's own
    validation_share: Share = 0.2  # of users, whose last event validates the towers and trains the ranker
    positives: str | None = None  # the label column that marks the events to learn from; "" for every row
    weights: str | None = None  # the column that says how much each event counts


@dataclass(frozen=True)
class IndexConfig:
    """The Int8 IVF. What is left out follows the size of the catalog."""

    lists: Annotated[int, Meta(ge=1, le=32_768)] | None = None
    probes: Positive | None = None  # a search reads at least this many lists,
    scanned: Annotated[int, Meta(ge=0)] | None = None  # and goes on until it has scored this many eligible items
    rescore: bool = True  # unranked results are scored again from the embedding cache


@dataclass(frozen=True)
class FilterConfig:
    """The Bloom index. These settings trade bytes for time, and never change an answer."""

    bloom_bits: Annotated[int, Meta(ge=1, le=256)] = 24  # for each rare value that the average item has
    bloom_hashes: Annotated[int, Meta(ge=1, le=8)] = 3
    exact_planes: Annotated[int, Meta(ge=0, le=1024)] = 64  # at most, for each column's frequent values


@dataclass(frozen=True)
class RetrievalConfig:
    """How many candidates reach the ranker, and from where."""

    beams: tuple[Annotated[int, Meta(ge=1, le=16_384)], ...] | None = None  # the beam's width after each level
    min_candidates: Annotated[int, Meta(ge=1, le=65_536)] = 256
    candidates_per_result: Annotated[int, Meta(ge=1, le=64)] = 2
    ann_share: Share = 0.5  # of a hybrid request's candidate budget
    vectors: Annotated[int, Meta(ge=1, le=16)] = 1  # that a ranked request searches with
    items_per_sid: Annotated[int, Meta(ge=1, le=65_536)] = 8  # a SID gives more only when the budget would go unfilled
    matcher: Literal["exact", "prefix"] = "exact"  # what steers the beam; results are checked exactly either way
    # Parallel verification: true calibrates, at publish, the most eligible items for it at each step; a list gives them
    tree: bool | tuple[Annotated[int, Meta(ge=0, le=1024)], ...] = False
    # Of the decoder's weights and arithmetic. By default float32, but a checkpoint in bfloat16 stays so.
    precision: Literal["float32", "bfloat16"] | None = None

    def __post_init__(self) -> None:
        if self.tree and self.matcher != "exact":
            raise InputError('tree needs the exact count of eligible items. Leave it out, or set matcher = "exact".')

    def beam_widths(self, levels: int) -> list[int]:
        beams = list(self.beams or [DEFAULT_BEAM])
        if len(beams) not in (1, levels):
            raise InputError(
                f"the config, retrieval.beams: {len(beams)} widths are given for Semantic IDs of {levels} levels. "
                "Give one for each level, or one for all."
            )
        if isinstance(self.tree, tuple) and len(self.tree) != levels - 1:
            raise InputError(
                f"the config, retrieval.tree: give {levels - 1} limits, one for each step but the last, or true."
            )
        return beams * (levels // len(beams))


@dataclass(frozen=True)
class Config:
    """All the sections of a config."""

    columns: Columns = field(default_factory=Columns)
    user_attributes: dict[str, AttributeType] = field(default_factory=dict)
    item_attributes: dict[str, AttributeType] = field(default_factory=dict)
    content: ContentConfig = ContentConfig()
    sid: SidConfig = SidConfig()
    encoder: EncoderConfig = EncoderConfig()
    decoder: DecoderConfig = DecoderConfig()
    prompt: PromptConfig = PromptConfig()
    compression: CompressionConfig = CompressionConfig()
    ranker: RankerConfig = RankerConfig()
    trend: TrendConfig = TrendConfig()
    value: ValueConfig = ValueConfig()
    training: TrainingConfig = TrainingConfig()
    index: IndexConfig = IndexConfig()
    filter: FilterConfig = FilterConfig()
    retrieval: RetrievalConfig = RetrievalConfig()

    def __post_init__(self) -> None:
        for name, kind in self.item_types().items():
            if name in RESERVED or (name in OWNERS and kind != "text"):
                raise InputError(f"item_attributes: {name} is read in a way of its own. Leave it out.")

    def item_types(self) -> dict[str, str]:
        """`item_attributes`, by the names that filters use."""
        return by_our_names(self.item_attributes, self.columns.items)

    def user_type(self, name: str) -> str:
        """How a table's column of that user attribute is read. In a request 19.90 is 19.9, so text is "any" value."""
        kind = next((kind for one, kind in self.user_attributes.items() if fold(one) == fold(name)), "")
        return "any" if kind == "text" else kind

    def item_columns(self) -> TypedColumns:
        return TypedColumns(**vars(self.columns), declared=self.item_types())
