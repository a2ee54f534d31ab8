"""Trains the ranker and the tasks beside a user's own encoder, which stays as it is, and so do the items' vectors.

Those stages expect vectors of unit length and scores at our temperature. So they are shown the user's at that scale,
and their weights are then changed to suit the real one.
"""

import copy
import logging
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn import functional as F

from silvergrace.catalog.columns import Items
from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.indexing.embedding.items import given_vectors
from silvergrace.indexing.strings import string_table
from silvergrace.layers.codec.custom_tokenizer import CustomTokenizer
from silvergrace.layers.ranking.ranker import Ranker
from silvergrace.layers.ranking.tasks import TaskHeads
from silvergrace.layers.towers.custom import CustomPart, copy_to, state_of
from silvergrace.layers.towers.encoder import Encoding, UserEncoder
from silvergrace.layers.towers.item_encoder import ContentSpace, ItemEncoder
from silvergrace.publish.tables.columns import Events, Users, attributes_of
from silvergrace.publish.training import distributed
from silvergrace.publish.training.checkpoint import Checkpoint
from silvergrace.publish.training.cleaning import forget_oldest
from silvergrace.publish.training.features import Features
from silvergrace.publish.training.flow import check_same_inputs
from silvergrace.publish.training.frozen_towers import TEMPERATURE, FrozenTowers
from silvergrace.publish.training.histories import Spans
from silvergrace.publish.training.loop import RunOptions
from silvergrace.publish.training.splits import split_log
from silvergrace.publish.training.stages import Stages
from silvergrace.publish.training.trained import TrainedLayers, TrainedModel
from silvergrace.text.messages import last_line

log = logging.getLogger("silvergrace")

BATCH = 256  # requests that the user's module is given at once
TOKENIZED = 1024  # of a history's newest ids
SCALE_REQUESTS, SCALE_ITEMS = 1024, 8192  # from which the scores' scale is found

OwnEncoder = tuple[CustomTokenizer, CustomPart]


class Scale(NamedTuple):
    """How the user's numbers compare with our towers'."""

    length: float  # of a typical item's vector
    unit: float  # the temperature of the scores, over ours


class EncodedLog:
    """The user's encoder over a log. A request is given by its user, and by the place in the log that follows it."""

    def __init__(
        self, encoder: OwnEncoder, ids: pa.Array, vectors: Tensor, stages: Stages, users: Users | None, features: int
    ) -> None:
        """`ids` and `vectors` are those of all the log's items, and `features` is how many the tasks may read."""
        (self._tokenizer, part), self._events, self._ids, self.vectors = encoder, stages.events, ids, vectors
        self._part = CustomPart(copy_to(part.scripted, vectors.device), part.blank, 0, part.static, part.digest)
        self._users = attributes_of(users, self._events.user_ids) if self._tokenizer.count else []
        self.width, self.max_history, self.feature_count = vectors.size(1), stages.config.encoder.max_history, features
        self.gain = 1.0  # of the queries that the stages are shown
        self._encoded = np.zeros(len(self._events.items) + len(self._events.user_ids), bool)
        self._states: Tensor | None = None

    def queries(self, users: np.ndarray, places: np.ndarray) -> Tensor:
        parts = [slice(first, first + BATCH) for first in range(0, len(users), BATCH)]
        return torch.cat([self.vectors[:0], *(self._queries(users[part], places[part]) for part in parts)])

    def states(self, users: np.ndarray, places: np.ndarray) -> Tensor:
        """The requests' states, which are kept, as every epoch of the tasks reads them all."""
        if self._states is None:
            self._states = torch.empty(len(self._encoded), self.width, dtype=torch.float16)
        keys = places + users  # so that a user's end is not the next one's start
        new = np.unique(keys, return_index=True)[1]
        new = new[~self._encoded[keys[new]]]
        self._states[keys[new]] = state_of(self.queries(users[new], places[new])).half().cpu()
        self._encoded[keys[new]] = True
        return self._states[keys].to(self.vectors.device, torch.float32)

    @torch.no_grad()
    def _queries(self, users: np.ndarray, places: np.ndarray) -> Tensor:
        events, device = self._events, self.vectors.device
        sizes = np.minimum(places - events.offsets[users], self.max_history)
        rows = torch.from_numpy(Spans(events.items, users, places - sizes, sizes).padded()).to(device)
        rows = F.pad(rows, [0, int(not sizes.any())], value=-1)
        tokens = list(map(self._tokens, users.tolist(), places.tolist()))
        inputs = {
            "history": self.vectors[rows] * (rows >= 0).unsqueeze(2),
            "lengths": torch.from_numpy(sizes).long().to(device),
            "tokens": torch.tensor(tokens, dtype=torch.int64, device=device),
        }
        try:
            return self._part.queries(inputs)
        except torch.OutOfMemoryError:
            raise
        except (torch.jit.Error, RuntimeError) as error:
            raise InputError(f"Your encoder fails on a history of {events.name}: {last_line(error)}") from None

    def _tokens(self, user: int, place: int) -> list[int]:
        if not self._tokenizer.count:
            return []
        events = self._events
        history = self._ids.take(events.items[max(events.offsets[user], place - TOKENIZED) : place]).to_pylist()
        try:
            return self._tokenizer(history, self._users[user])
        except InputError as error:
            raise InputError(f"{events.name}, the user {events.user_ids[user].as_py()!r}: {error}") from None


class _OwnTowers(FrozenTowers):
    """The towers, whose `encoder` is an `EncodedLog`."""

    def encode(self, histories: Spans) -> tuple[Encoding, Tensor]:
        encoded = cast(EncodedLog, self.encoder)
        query = encoded.queries(histories.users, histories.ends())
        return Encoding(query, state_of(query), query * encoded.gain), self.tensor(histories.padded())

    def states(self, histories: Spans, runs: np.ndarray, steps: np.ndarray) -> Tensor:
        return cast(EncodedLog, self.encoder).states(histories.users[runs], histories.starts[runs] + steps)


def with_vectors(events: Events, count: int, former_ids: pa.Array) -> Events:
    """The events on items that have a vector: the `count` of the catalog, and an earlier model's `former_ids`."""
    kept = np.append(np.ones(count, bool), pc.is_in(events.former_ids, former_ids).to_numpy(zero_copy_only=False))
    if lost := int((~kept[events.items]).sum()):
        log.info("%s events are left out, as their items have no embedding for your encoder to read.", f"{lost:,}")
    return forget_oldest(events.keep(kept[events.items]), count)


def train_beside(
    encoder: OwnEncoder, items: Items, events: Events, users: Users | None, config: Config, options: RunOptions
) -> TrainedModel:
    """Trains a new model. It has no trend, as the user's encoder has learned what is popular in its own way."""
    (epochs, holdout, seed, device), vectors, count = options, given_vectors(items), len(items.ids)
    check_same_inputs((config, epochs, seed, holdout, count, device.type, encoder[1].digest), items, events, users)
    events, random = with_vectors(events, count, items.ids[:0]), np.random.default_rng(seed)
    if not len(events.items):
        raise InputError(f"{events.name}: no event is for an item of {items.name}. Give a log that reaches those.")
    split = split_log(events, config, count, holdout, False, random)
    stages = Stages(events, split, config, options, random, Checkpoint())
    shown = stages.impressions(split.learned)
    known = np.union1d(
        np.flatnonzero(split.counted.incidence(count).sum(1)), shown.items if shown else np.zeros(0, int)
    )
    entries = torch.zeros(count, dtype=torch.int64)
    entries[known] = torch.arange(1, len(known) + 1)

    features = stages.features(users, F.normalize(vectors, dim=1))
    space = ContentSpace("embedding", vectors.size(1), "", string_table([]), torch.zeros(0, 0, dtype=torch.float16))
    stages.report = report = stages.describe(features, space, count - len(known)) | {"trend": None}
    encoded = EncodedLog(encoder, items.ids, vectors.to(device), stages, users, features.layer.count)
    with options.seeded():
        scale = Scale(*distributed.broadcast(lambda: _measure(encoded, split.learned, random)))
        report["scale"] = scale._asdict()
        ranker, tasks = fit_heads(encoded, scale, stages, features, entries, count)
    none = vectors.new_zeros(0, vectors.size(1))
    item_encoder = ItemEncoder(space, none, string_table(items.ids.take(known)), None, none.clone(), False)
    layers = TrainedLayers(features.layer, None, None, ranker, tasks, item_encoder)
    return TrainedModel(layers, vectors, entries.new_zeros(count, 0), entries, report)


def fit_heads(
    encoded: EncodedLog,
    scale: Scale,
    stages: Stages,
    features: Features,
    entries: Tensor,
    count: int,
    start: tuple[Ranker, TaskHeads] | None = None,
) -> tuple[Ranker, TaskHeads]:
    """The ranker and the tasks, on the CPU, for a catalog of `count` items. A refresh goes on from `start`."""
    encoded.gain, device = scale.length / scale.unit, encoded.vectors.device
    vectors = encoded.vectors / scale.length
    towers = _OwnTowers(cast(UserEncoder, encoded), features.table, vectors, entries.to(device, torch.int32), count)
    earlier: tuple[Ranker | None, TaskHeads | None] = (None, None) if start is None else copy.deepcopy(start)
    for layer in earlier:
        if layer is not None:
            layer.rescale(1 / scale.length, 1 / scale.unit)
    heads = stages.ranker(towers, earlier[0]), stages.tasks(towers, earlier[1])
    for layer in heads:
        layer.cpu().eval().requires_grad_(False)
        layer.rescale(*scale)
    return heads


def _measure(encoded: EncodedLog, histories: Spans, random: np.random.Generator) -> tuple[float, float]:
    """The fields of `Scale`. The temperature is that at which some users' last events are the likeliest."""
    random, vectors = copy.deepcopy(random), encoded.vectors  # one rank measures, and all must draw alike afterwards
    some = histories[random.permutation(len(histories))[:SCALE_REQUESTS]]
    others = vectors[random.permutation(len(vectors))[:SCALE_ITEMS]].double()
    queries = encoded.queries(some.users, some.ends() - 1).double()
    wanted = (queries * vectors[some.items[some.ends() - 1].astype(np.int64)]).sum(1, keepdim=True)
    margins = F.pad(queries @ others.T - wanted, [1, 0])
    spread = float(margins.std(1).mean()) or 1.0
    choices = [spread * 2 ** (step / 2) for step in range(-8, 3)]
    temperature = min(choices, key=lambda one: float((margins / one).logsumexp(1).mean()))
    return float(others.norm(dim=1).mean()) or 1.0, temperature / TEMPERATURE
