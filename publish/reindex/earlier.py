"""`publish --from`: what a new catalog takes from an earlier model, in place of training."""

import dataclasses
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from silvergrace import artifact
from silvergrace.artifact.shards import is_set, read_set, shard_path
from silvergrace.catalog.column_names import LIMITS
from silvergrace.catalog.columns import Items
from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.indexing.embedding.content import describe_content
from silvergrace.indexing.embedding.items import dumped_items, embed_items, weights_digest
from silvergrace.indexing.read_back import read_texts
from silvergrace.indexing.strings import strings_of
from silvergrace.layers.ann.cache import EmbeddingCache
from silvergrace.layers.codec.strings import StringTable
from silvergrace.layers.ranking.event_summary import EventSummary
from silvergrace.layers.retriever import Retriever
from silvergrace.layers.towers.item_encoder import ItemEncoder
from silvergrace.live.edits import Edit
from silvergrace.live.times import VersionTimes
from silvergrace.machine.devices import workspace
from silvergrace.publish.clustering.sids import describe_sids
from silvergrace.publish.config_file import ConfigSource, load_config
from silvergrace.publish.custom.parts import CustomModule, custom_of
from silvergrace.publish.pretrained.flow import PretrainedDecoder, pretrained_of
from silvergrace.publish.reindex.folding import Fold, as_served
from silvergrace.publish.training import cleaning
from silvergrace.publish.training.trained import FormerItems, TrainedLayers, TrainedModel
from silvergrace.publish.training.trend import with_new_items

log = logging.getLogger("silvergrace")

_LEARNED = ("sid", "encoder", "decoder", "compression", "ranker", "training", "trend")  # these describe the weights
_ENDS_HISTORIES = 1  # the column of the event summary that counts an item's newest events most


class _KnownItems(NamedTuple):
    """The items of one trained file, and its former ones."""

    ids: StringTable
    former_ids: StringTable | None
    cache: EmbeddingCache
    summary: EventSummary

    @classmethod
    def of(cls, module: Retriever) -> "_KnownItems":
        assert module.pipeline.ranker is not None
        return cls(module.codec.ids, module.codec.former_ids, module.pipeline.cache, module.pipeline.ranker.summary)


class EarlierModel(NamedTuple):
    """What a publish keeps of an earlier model: not its catalog, which may be large. The defaults mean no model."""

    config: Config  # for the new model
    asked: Config  # the same, with what was given of the sections that describe the weights
    files: Sequence[Path] = ()
    layers: TrainedLayers | None = None  # None for a model of vectors alone
    custom: Mapping[str, CustomModule] = {}
    fold: Fold | None = None
    training: dict[str, Any] | None = None  # the reports in its manifest
    compression: dict[str, Any] | None = None
    limits: Collection[str] = ()  # `limits_of` its table
    version: str = ""
    pretrained: PretrainedDecoder | None = None
    known: Sequence[_KnownItems] = ()  # held only where a user's decoder makes the file slow to read again

    def refreshed(self) -> Config:
        """The config for training this model further, in which `[training]` may change."""
        if self.layers is None or "log" not in (self.training or {}):
            raise InputError(
                f"{self.files[0]} has no training to go on from. Leave out --from to train anew, or --events."
            )
        return dataclasses.replace(self.config, training=self.asked.training)

    def check_columns(self, items: Items) -> None:
        """Refuses a table that has lost a column that limits ads, as it would serve them to everyone, or for ever."""
        if lost := [column for column in self.limits if column in items.lacks]:
            raise InputError(
                f"{items.name}, header: the earlier catalog had {' and '.join(lost)}, and this table has no such "
                "column, which would serve ads too widely. Export it again, or name yours under [columns.items] in "
                f"the config. If that is meant, add an empty column {lost[0]}."
            )


def read_earlier(path: Path, config: ConfigSource, edits: dict[str, Edit] | None) -> EarlierModel:
    """Reads a model or a set. `config` is merged into the model's, and `edits` are a host's, to be folded."""
    files = [shard_path(path, index) for index in range(len(read_set(path)))] if is_set(path) else [path]
    manifest, loaded = artifact.read(files[0])  # every shard holds all the weights
    module, before = cast(Retriever, loaded), load_config(manifest["config"])
    asked = load_config(config, before)
    settings, fold, pretrained = _inherit(before, asked), None, pretrained_of(module, manifest, before)
    if pretrained is not None or module.pipeline.generator is None:  # then no training settled it
        settings = dataclasses.replace(settings, compression=asked.compression)

    def shards() -> Iterator[Retriever]:
        yield module
        yield from (cast(Retriever, artifact.read(file)[1]) for file in files[1:])

    if (limits := manifest["publish"].get("limits")) is None:  # format 1 did not record them
        limits = sorted({column for shard in shards() for column in _limits_indexed(shard)})
    if edits is not None:
        fold = Fold(as_served(edits, shards(), VersionTimes.of(manifest)), module, settings)
    reports = manifest["training"], manifest["compression"]
    return EarlierModel(
        settings,
        asked,
        files,
        trained_layers_of(module),
        custom_of(module, path),
        fold,
        *reports,
        limits,
        manifest["model_version"],
        pretrained,
        [_KnownItems.of(module)] if pretrained and module.pipeline.ranker else (),
    )


def limits_of(items: Items) -> list[str]:
    """The columns, of `targeting`, `start` and `end`, in which some item has a value."""
    rules = items.targeting is not None and items.targeting.null_count < len(items.targeting)
    return _limits(rules, np.isfinite(items.start).any(), np.isfinite(items.end).any())


def _limits_indexed(module: Retriever) -> list[str]:
    targeting = module.pipeline.targeting
    starts, lasts = targeting.range_bounds[:, targeting.range_slots == 0].numpy()  # the time's slot
    blocks = None if module.texts is None else module.texts.rules
    rules = blocks is not None and ((count := int(blocks.starts[0, -1])) > 1 or any(read_texts(blocks, [count - 1])))
    return _limits(rules, np.isfinite(starts).any(), (lasts < np.finfo(np.float64).max).any())


def _limits(*held: object) -> list[str]:
    return [column for column, is_held in zip(LIMITS, held) if is_held]


def reuse(layers: TrainedLayers, items: Items, config: Config, device: torch.device) -> TrainedModel:
    """Encode another catalog without training."""
    encoder, items = layers.item_encoder, items if layers.decoder else dataclasses.replace(items, sid=None)
    space, codes, given = encoder.content, layers.decoder.codes if layers.decoder else [], items.sid is not None
    if (
        is_dumped := items.dump is not None
        and encoder.tower is not None
        and items.dump.weights == weights_digest(encoder)
    ):
        vectors, sids, entries, content = dumped_items(encoder, codes, items)
    else:
        items = as_content(items, encoder)
        given = items.sid is not None
        vectors, sids, entries, content = embed_items(encoder, codes, items, config.content.model, device)
    if len(encoder.codebooks) > 0 and given and not is_dumped:
        log.warning(
            "%s has a sid column, but the model learned SIDs of its own. Drop it unless they agree.", items.name
        )
    new = int((entries == 0).sum())
    if new and space.source == "events" and not space.columns():
        log.warning("%d items of %s have neither content nor events, so the model cannot place them.", new, items.name)
    if layers.trend is not None:
        layers = dataclasses.replace(layers, trend=with_new_items(layers.trend, new, layers.tasks.temperature))
    report = {"content": describe_content(space), "new_items": new}
    if codes:
        report["sids"] = describe_sids(sids.to(workspace(2 * sids.nbytes, device)), codes, None if given else content)
    return TrainedModel(layers, vectors, sids, entries, report)


def as_content(items: Items, encoder: ItemEncoder) -> Items:
    """The items without what some towers made of them, if they are a dump's and are to be encoded again."""
    if items.dump is None or not items.dump.weights:
        return items
    if encoder.tower is None or encoder.content.source == "embedding":
        raise InputError(
            f"{items.name} is a dump, which has a model's retrieval vectors and not the embeddings that they were made "
            "from. Give --from the model that was dumped, without --events, or publish the original table."
        )
    if encoder.content.source != "events":
        log.warning("%s is a dump, so its items are encoded again from only the start of their text.", items.name)
    return dataclasses.replace(items, embedding=None, sid=None if len(encoder.codebooks) > 0 else items.sid)


def _inherit(earlier: Config, given: Config) -> Config:
    if set(given.content.column_names()) != set(earlier.content.column_names()):
        log.warning("content.columns stays as the earlier model was trained. To change it, leave out --from.")
    content = dataclasses.replace(earlier.content, model=given.content.model or earlier.content.model)
    return dataclasses.replace(given, content=content, **{name: getattr(earlier, name) for name in _LEARNED})


def trained_layers_of(module: Retriever) -> TrainedLayers | None:
    pipeline, features, item_encoder = module.pipeline, module.codec.features, module.item_encoder
    if features is None:
        return None
    assert pipeline.ranker is not None
    assert pipeline.tasks is not None
    assert item_encoder is not None
    decoder = pipeline.generator.decoder.weights if pipeline.generator and module.codec.prompt is None else None
    trend = None if pipeline.boost is None else pipeline.boost.trend
    return TrainedLayers(
        features, pipeline.encoder, decoder, pipeline.ranker, pipeline.tasks, item_encoder, trend, module.record
    )


def find_former_items(earlier: EarlierModel, ids: pa.Array) -> FormerItems:
    """The items that the model knew and `ids` lacks. It is read again, not to be held until the table is known."""
    known = earlier.known or (_KnownItems.of(cast(Retriever, artifact.read(file)[1])) for file in earlier.files)
    parts = [part for one in known for part in _lacking(one, ids)]
    names, vectors, entries = zip(*(items for items, _ in parts))
    newest = np.argsort(np.concatenate([ages for _, ages in parts]), kind="stable")[: cleaning.MAX_FORMER]
    return FormerItems(pa.concat_arrays(names), torch.cat(vectors), torch.cat(entries)).take(newest)


def _lacking(items: _KnownItems, ids: pa.Array) -> list[tuple[FormerItems, np.ndarray]]:
    """One file's items that `ids` lacks, with ages to sort by: those that leave now first, newest events first."""
    cache, lateness = items.cache, items.summary.statistics[:, _ENDS_HISTORIES].double()
    by_entry = -lateness.sigmoid()
    by_entry[0] = 0  # an item that never had events

    def take(table: StringTable, first: int, ages: np.ndarray) -> tuple[FormerItems, np.ndarray]:
        known = strings_of(table)
        rows = np.flatnonzero(pc.invert(pc.is_in(known, ids)).to_numpy(zero_copy_only=False))
        rows = rows[np.argsort(ages[rows], kind="stable")[: cleaning.MAX_FORMER]]
        chosen = torch.from_numpy(first + rows)
        return FormerItems(known.take(rows), cache(chosen), cache.entries[chosen]), ages[rows]

    parts = [take(items.ids, 0, by_entry[cache.entries[: cache.size()]].numpy())]
    if items.former_ids is not None:
        count = items.former_ids.size()
        # As shares, so that the items of different shards can be set side by side.
        parts.append(take(items.former_ids, cache.size(), np.arange(1, count + 1) / count))
    return parts
