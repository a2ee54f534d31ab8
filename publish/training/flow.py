"""Training's flow: content vectors, the towers, the ranker, Semantic IDs, the decoder and the tasks.

The towers learn by a sampled softmax over the next event, or any of the next time's where events share one. The
decoder's soft targets cover the 64 items of highest dense score, the history, and what followed its newest items in the
log. Validation events stop the towers and the decoder early. On a GPU both train in bfloat16.
"""

import dataclasses
import logging
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy import sparse
from torch import Tensor

from silvergrace.catalog.columns import Items
from silvergrace.config import Config, SidConfig
from silvergrace.errors import InputError
from silvergrace.indexing.embedding.content import content_vectors
from silvergrace.indexing.embedding.items import TowerInputs
from silvergrace.indexing.embedding.sids import given_sids, nearest
from silvergrace.indexing.strings import string_table
from silvergrace.layers.towers.item_encoder import ItemEncoder
from silvergrace.publish.clustering.hierarchy import choose_branches
from silvergrace.publish.clustering.sids import SemanticIds, describe_sids, encode_sids, fit_sids
from silvergrace.publish.tables.columns import Events, Users
from silvergrace.publish.training import distributed
from silvergrace.publish.training.checkpoint import Checkpoint
from silvergrace.publish.training.cleaning import forget_oldest
from silvergrace.publish.training.content import CONTENT_CLASSES, fit_content, with_former_content
from silvergrace.publish.training.histories import Spans, cut_windows, without_last
from silvergrace.publish.training.loop import RunOptions
from silvergrace.publish.training.splits import split_log
from silvergrace.publish.training.stages import Stages
from silvergrace.publish.training.trained import TrainedLayers, TrainedModel
from silvergrace.publish.training.trend import fit_trend, trend_layer
from silvergrace.publish.training.two_tower import TwoTowerModel

log = logging.getLogger("silvergrace")


def train(
    items: Items,
    events: Events,
    users: Users | None,
    config: Config,
    options: RunOptions,
    checkpoint: Checkpoint,
    decodes: bool = True,
) -> TrainedModel:
    """Trains a new model. Its SIDs are clustered from the towers' item vectors. Unless it `decodes`, it has none.

    On a CPU, the same seed and numbers of threads and ranks give the same weights, whether or not training was resumed.
    """
    epochs, holdout, seed, device = options
    check_same_inputs((config, epochs, seed, holdout, len(items.ids), device.type), items, events, users)
    random, count = np.random.default_rng(seed), len(items.ids)
    events = forget_oldest(events, count)
    ends = without_last(events, events.offsets[1:]) if holdout else events.offsets[1:]
    given = np.arange(len(events.items)) < ends[events.users()]
    history = fit_trend(events, given, count + len(events.former_ids), config.trend, holdout)
    split = split_log(events, config, count, holdout, history is not None, random)
    stages, histories = Stages(events, split, config, options, random, checkpoint), split.learned
    shown = stages.impressions(histories)
    if not len(split.validation):
        log.info("Too few users validate, so training runs all its epochs and the ranker is the dense score.")

    user_sids = None if items.sid is None else given_sids(items)
    if hierarchical := user_sids is None and config.sid.method == "hierarchical":
        choose_branches(config.sid, len(items.ids), config.encoder.width)  # so that it refuses before training
    ids = pa.concat_arrays([items.ids, events.former_ids])

    def incidence(spans: Spans) -> sparse.csr_array:
        return cut_windows(dataclasses.replace(spans, weights=None), config.encoder.max_history).incidence(len(ids))

    together = incidence(histories)
    if not together[:count].nnz:
        raise InputError(
            f"{events.name}: no event that is left to train on is for an item of {items.name}. Give a log that "
            "reaches the catalog's items."
        )
    # Vectors that came from the events that validate would give those away.
    earlier = together if split.latest is None else incidence(split.first)
    space = distributed.broadcast(
        lambda: fit_content(items, earlier[:count], config.content, seed, config.item_types()), *CONTENT_CLASSES
    )
    content = with_former_content(content_vectors(space, items, device), together)
    known = np.flatnonzero(together.sum(1))  # an item without events is as a new one: it has no id embedding
    if shown is not None:  # but one that was shown and never chosen is not new
        known = np.union1d(known, shown.items)
    rows = torch.full([len(content)], -1)
    rows[known] = torch.arange(len(known))
    former = torch.from_numpy(known[known >= count])
    features = stages.features(users, content)
    stages.report = report = stages.describe(features, space, count - len(known) + len(former))
    report["trend"] = history and history.report
    stages.open_checkpoint(None, known, features.table, content.cpu().numpy(), items.sid)

    def sids_for(name: str, vectors: Tensor, sid: SidConfig) -> SemanticIds:
        if user_sids is not None:  # a former item has no SID, and takes that of the nearest item
            sids = torch.cat([user_sids, user_sids[nearest(vectors[count:], vectors[:count]).cpu()]])
            return SemanticIds(sids, (user_sids.amax(0) + 1).tolist(), torch.zeros(0, vectors.size(1)))
        fitted = distributed.broadcast(lambda: checkpoint.once(name, lambda: fit_sids(vectors[:count], sid, seed)))
        return encode_sids(vectors, sid, *fitted)

    with options.seeded():
        # Tokens are summed into an item's vector, so they need codes that mean the same under every prefix.
        residual = SidConfig(levels=config.sid.levels, codes=config.sid.codes)
        tokens = sids_for("content codebooks", content, residual)
        catalog = TowerInputs(rows, content, tokens.sids).to(device)
        model = TwoTowerModel(catalog, count, tokens.codes, features, config, history)
        frozen, ranker = stages.towers_and_ranker(model)
        sids, codes, codebooks = SemanticIds(tokens.sids[:, :0], [], torch.zeros(0, config.encoder.width))
        if decodes:
            sids, codes, codebooks = sids_for("SID codebooks", frozen.vectors, config.sid)
            report["sids"] = describe_sids(sids[:count], codes, content[:count] if user_sids is None else None)
        data = stages.distillation(frozen, ranker, sids)
        decoder = stages.decoder(data, codes) if decodes else None
        tasks = stages.tasks(frozen)

    known_ids = string_table(ids.take(known))
    item_encoder = ItemEncoder(space, tokens.codebooks, known_ids, model.tower, codebooks, hierarchical)
    trend = history and trend_layer(history, known, int((rows[:count] < 0).sum()), tasks.temperature)
    layers = TrainedLayers(features.layer, model.encoder, decoder, ranker, tasks, item_encoder, trend)
    return TrainedModel.of(layers, data, report, ids, former)


def check_same_inputs(settings: object, items: Items, events: Events, users: Users | None) -> None:
    """Refuses ranks that read different tables or settings, which would fall out of step or learn amiss."""
    if distributed.is_single():
        return
    columns = [] if users is None else [column.codes for column in users.attributes.values()]
    lengths = None if items.text is None else pc.binary_length(items.text).fill_null(0).to_numpy()
    content = [array for array in (lengths, items.embedding, items.sid) if array is not None]
    content += [column.codes for column in items.attributes.values()]
    arrays = events.items, events.offsets, events.times, *events.labels.values(), *columns, *content
    if events.impressions is not None:
        arrays += events.impressions.items, events.impressions.places
    checksums = [zlib.crc32(np.ascontiguousarray(array).data) for array in arrays]
    digests = distributed.all_gather((repr(settings), checksums))
    if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise InputError(
            f"rank {others[0]} has other tables, settings or kind of device than rank 0. Give every machine the same."
        )
