"""`publish --from --events`: goes on training an earlier model, on the events that it has not seen.

The content space and the codebooks stay as they were. Items and attribute values that are new get rows of their own.
"""

import dataclasses
import logging
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from silvergrace.catalog.columns import Items
from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.indexing.embedding.content import content_vectors
from silvergrace.indexing.embedding.items import TowerInputs, given_vectors
from silvergrace.indexing.embedding.sids import assign_sids, given_sids, nearest
from silvergrace.indexing.strings import rows_in, string_table
from silvergrace.layers.generative.packed_decoder import PackedDecoder
from silvergrace.layers.towers.item_encoder import ItemEncoder
from silvergrace.publish.clustering.sids import describe_sids, encode_sids
from silvergrace.publish.compression.unpacking import unpack
from silvergrace.publish.reindex.new_events import WHOLE, NewEvents
from silvergrace.publish.reindex.records import log_after, record_after
from silvergrace.publish.reindex.renumbering import load_towers, renumbered_summary, renumbered_tasks
from silvergrace.publish.tables.columns import Users
from silvergrace.publish.training import cleaning
from silvergrace.publish.training.checkpoint import Checkpoint
from silvergrace.publish.training.content import with_former_content
from silvergrace.publish.training.event_summary import EarlierSummary
from silvergrace.publish.training.features import Features, extend_features
from silvergrace.publish.training.flow import check_same_inputs
from silvergrace.publish.training.loop import RunOptions
from silvergrace.publish.training.own_encoder import EncodedLog, OwnEncoder, Scale, fit_heads, with_vectors
from silvergrace.publish.training.splits import split_log
from silvergrace.publish.training.stages import Stages
from silvergrace.publish.training.trained import FormerItems, TrainedLayers, TrainedModel
from silvergrace.publish.training.trend import continue_trend, replay_trend, trend_layer
from silvergrace.publish.training.two_tower import FixedVectors, TwoTowerModel

log = logging.getLogger("silvergrace")


class WarmStart(NamedTuple):
    """What a refresh takes from the earlier model."""

    layers: TrainedLayers
    training: dict[str, Any]  # the report in its manifest
    former: FormerItems  # the items that it knew and the new catalog lacks
    version: str
    encoder: OwnEncoder | None  # the user's, in place of our towers


class _Numbering(NamedTuple):
    """The items of a refresh: the catalog's, then the log's other ones, and then the earlier model's other ones."""

    ids: pa.Array
    earlier: Tensor  # each one's entry in the earlier model, or 0
    known: np.ndarray  # those that have an entry now, in its order
    rows: Tensor  # each one's place among those, or -1
    fixed: FixedVectors | None
    former: Tensor  # those that histories may name, although the catalog lacks them


def refresh(
    items: Items,
    given: NewEvents,
    users: Users | None,
    start: WarmStart,
    config: Config,
    options: RunOptions,
    checkpoint: Checkpoint,
) -> TrainedModel:
    """Trains every stage a little further, and adds the new events to the counts. With 0 epochs it only counts."""
    (epochs, _, seed, device), earlier, count = options, start.layers, len(items.ids)
    check_same_inputs((config, epochs, seed, count, device.type, start.version), items, given.events, users)
    given = given._replace(events=cleaning.forget_oldest(given.events, count))
    described = log_after(start.training["log"], given, items)
    if start.encoder is not None:
        given = given._replace(events=with_vectors(given.events, count, start.former.ids))
    events, new, uncounted, random = given.to_learn(), given.marks(), given.uncounted(), np.random.default_rng(seed)
    numbering = _number(items, given, start)
    source = torch.nn.functional.pad(numbering.earlier[numbering.known], [1, 0])
    history = None
    if earlier.trend is not None:
        history = continue_trend(earlier.trend, numbering.earlier, events, uncounted, start.training["trend"])
        if earlier.record is not None and (new & ~uncounted).any():
            history = replay_trend(history, earlier.record, numbering.earlier, events, new)

    if epochs == 0:
        config = dataclasses.replace(config, training=dataclasses.replace(config.training, validation_share=0))
    unseen = uncounted & (events.times > given.unseen_after)
    split = split_log(events, config, count, False, history is not None, random, new, unseen)
    summary = renumbered_summary(earlier.ranker.summary, source)
    counted = EarlierSummary(summary, given.to_count() if summary.totals.any() else events, given.timed)
    stages = Stages(events, split, config, options, random, checkpoint, counted)
    if not len(stages.windows) and epochs != 0:
        raise InputError(
            f"{events.name}: no new event is left to train on. Give more, or only count them with --epochs 0."
        )
    training_users = stages.labelled.histories.users
    lists = torch.zeros(0) if earlier.encoder is None else earlier.encoder.feature_lists
    features = extend_features(earlier.features, lists, users, events, training_users)
    if earlier.features.count and users is None and epochs != 0:
        log.warning("The model reads user attributes, and is refreshed without any. Give them with --users.")
    untrained, found = start.training.get("only_counted", 0), int((new & ~uncounted).sum())
    if epochs != 0 and given.timed and found < WHOLE * untrained:
        log.warning(
            "%s lacks %s events that the earlier model only counted. To learn them, give all since it trained.",
            *(events.name, f"{untrained - found:,}"),
        )

    report: dict[str, Any] = start.training | {
        "holdout": False,
        "seed": seed,
        "from": start.version,
        "users": len(split.learned),
        "events": int(new.sum()),
        "only_counted": untrained + int(new.sum()) if epochs == 0 else 0,
        "validation_events": len(split.validation),
        "user_features": features.layer.count,
        "cleaning": events.report,
        "new_items": int((numbering.rows[:count] < 0).sum()),
        "log": described,
    }
    stages.report, record = report, record_after(earlier, given, source, trains=epochs != 0)
    if start.encoder is not None:
        trained = _beside_own_encoder(items, users, start, stages, features, numbering, source)
        return trained.with_layers(record=record)

    encoder, codes = earlier.item_encoder, earlier.decoder.codes if earlier.decoder else []
    assert encoder.tower is not None
    content = content_vectors(encoder.content, items, device, config.content.model)
    content = with_former_content(content, stages.windows.incidence(len(numbering.ids)))
    user_sids = None if len(encoder.codebooks) else given_sids(items, codes)

    def with_former(sids: Tensor, vectors: Tensor) -> Tensor:
        return torch.cat([sids, sids[nearest(vectors[count:], vectors[:count]).cpu()]])

    if user_sids is None:
        tokens = assign_sids(content, list(encoder.codebooks.split(encoder.tower.codes)), device)
    else:
        tokens = with_former(user_sids, content)

    stages.open_checkpoint(start.version, numbering.known, features.table, content.cpu().numpy(), items.sid)
    with options.seeded():
        catalog = TowerInputs(numbering.rows, content, tokens).to(device)
        model = TwoTowerModel(catalog, count, encoder.tower.codes, features, config, history)
        model.fixed = numbering.fixed and FixedVectors(*(tensor.to(device) for tensor in numbering.fixed))
        load_towers(model, earlier, source)
        model.temperature = earlier.tasks.temperature
        if epochs == 0:
            frozen, ranker = model.eval().frozen(), earlier.ranker
            ranker.summary = stages.summary(frozen.entries, split.counted)
        else:
            frozen, ranker = stages.towers_and_ranker(model, earlier.ranker)

        if not codes:
            sids = tokens[:, :0]
        elif user_sids is None:
            sids = encode_sids(frozen.vectors, config.sid, codes, encoder.sid_codebooks).sids
        else:
            sids = with_former(user_sids, frozen.vectors)
        if codes:
            report["sids"] = describe_sids(sids[:count], codes, content[:count] if user_sids is None else None)
        data, decoder = stages.distillation(frozen, ranker, sids), earlier.decoder
        tasks = renumbered_tasks(earlier.tasks, source, features.layer.count)
        if epochs != 0:
            if isinstance(decoder, PackedDecoder):
                decoder = stages.decoder(data, codes, unpack(decoder).requires_grad_())
            tasks = stages.tasks(frozen, tasks)

    known_ids = string_table(numbering.ids.take(numbering.known))
    item_encoder = ItemEncoder(
        encoder.content, encoder.codebooks, known_ids, model.tower, encoder.sid_codebooks, encoder.hierarchical
    )
    trend = history and trend_layer(history, numbering.known, report["new_items"], tasks.temperature)
    layers = TrainedLayers(features.layer, model.encoder, decoder, ranker, tasks, item_encoder, trend, record)
    return TrainedModel.of(layers, data, report, numbering.ids, numbering.former)


def _beside_own_encoder(
    items: Items,
    users: Users | None,
    start: WarmStart,
    stages: Stages,
    features: Features,
    numbering: _Numbering,
    source: Tensor,
) -> TrainedModel:
    """The rest of a refresh for a model in which only the ranker and the tasks were trained."""
    earlier, count, entries, options = start.layers, len(items.ids), numbering.rows + 1, stages.options
    encoder, vectors = earlier.item_encoder, given_vectors(items, earlier.item_encoder.content.width)
    if numbering.fixed is not None:
        vectors = torch.cat([vectors, start.former.vectors[numbering.fixed[0][count:]]])
    ranker, tasks = earlier.ranker, renumbered_tasks(earlier.tasks, source, features.layer.count)
    if options.epochs == 0:
        ranker.summary = stages.summary(entries.int(), stages.split.counted)
    else:
        assert start.encoder is not None
        on_device, scale = vectors.to(options.device), Scale(**start.training["scale"])
        encoded = EncodedLog(start.encoder, numbering.ids, on_device, stages, users, features.layer.count)
        with options.seeded():
            ranker, tasks = fit_heads(encoded, scale, stages, features, entries, count, (ranker, tasks))
    encoder.ids, kept = string_table(numbering.ids.take(numbering.known)), numbering.former
    layers = TrainedLayers(features.layer, None, None, ranker, tasks, encoder)
    former = FormerItems(numbering.ids.take(kept.numpy()), vectors[kept], entries[kept])
    return TrainedModel(
        layers, vectors[:count], entries.new_zeros(count, 0), entries[:count], stages.report, None, former
    )


def _number(items: Items, given: NewEvents, start: WarmStart) -> _Numbering:
    events, count = given.events, len(items.ids)
    others = start.former.ids.filter(pc.invert(pc.is_in(start.former.ids, events.former_ids)))
    ids = pa.concat_arrays([items.ids, events.former_ids, others])
    earlier = rows_in(start.layers.item_encoder.ids, ids) + 1
    places = pc.index_in(ids, start.former.ids).fill_null(-1).to_numpy()
    has_events = earlier.numpy() > 0
    has_events[events.items[given.marks()]] = True
    if events.impressions is not None:
        has_events[events.impressions.items] = True
    former = count + np.flatnonzero((has_events | (places >= 0))[count:])[: cleaning.MAX_FORMER]
    known, rows = np.flatnonzero(has_events), torch.full([len(ids)], -1)
    rows[known] = torch.arange(len(known))
    fixed = FixedVectors(torch.tensor(places).long(), start.former.vectors) if len(start.former.ids) else None
    return _Numbering(ids, earlier, known, rows, fixed, torch.from_numpy(former))
