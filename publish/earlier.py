"""`publish --from`: what a new catalog takes from an earlier model, in place of training."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from silvergrace import artifact
from silvergrace.config import Config
from silvergrace.devices import workspace
from silvergrace.errors import InputError
from silvergrace.items.names import column_name
from silvergrace.items.placing import place
from silvergrace.items.records import Items
from silvergrace.layers.retriever import Retriever
from silvergrace.publish.clustering.sids import describe_sids
from silvergrace.publish.config_file import load_config
from silvergrace.publish.folding import Change, Fold
from silvergrace.publish.own_parts import Own, parts_of
from silvergrace.publish.training.trained import Towers, Trained
from silvergrace.shards import is_set, read_set, shard_path
from silvergrace.times import to_seconds

log = logging.getLogger("silvergrace")

_LEARNED = ("sid", "encoder", "decoder", "compression", "ranker", "training")  # these describe the weights


class Earlier(NamedTuple):
    """It holds none of the earlier catalog, which may be as large as the new one. The defaults mean no model."""

    config: Config  # for the new model
    towers: Towers | None = None  # None for a model of vectors alone
    own: Mapping[str, Own] = {}
    fold: Fold | None = None
    training: dict[str, Any] | None = None  # the reports in its manifest
    compression: dict[str, Any] | None = None
    columns: Mapping[str, str] = {}  # its own config's `columns.items`

    def check_columns(self, items: Items) -> None:
        """A new config replaces the earlier one's mapping, and must not turn rules or flights into attributes."""
        named = set(map(column_name, self.config.columns.items))
        for ours, theirs in self.columns.items():
            name, meant = column_name(theirs), column_name(ours)
            if meant in ("targeting", "start", "end") and name in items.attributes and not named & {name, meant}:
                raise InputError(
                    f"{items.name}, header, field {theirs}: the earlier model read this column as {meant}, and this "
                    "config does not, which would serve ads too widely. Say what it is under [columns.items]: "
                    f'{meant} = "{theirs}", or "{name}" = "{theirs}" for an ordinary attribute.'
                )


def read_earlier(
    path: str | os.PathLike[str], given: Config | None, changes: Sequence[Change] | None, table_time: float | None
) -> Earlier:
    """`changes` are a host's edits. Without a `table_time`, the table is taken to be the one behind that model."""
    manifest, loaded = artifact.read(_weights_file(Path(path)))
    module, before = cast(Retriever, loaded), load_config(manifest["config"])
    config, fold = _inherit(before, given), None
    if changes is not None:
        if table_time is None:  # only a folded model's table is older than its catalog
            table_time = to_seconds(manifest.get("table_as_of", manifest["catalog_as_of"]))
        fold = Fold(changes, table_time, module, config)
    reports = manifest["training"], manifest["compression"]
    return Earlier(config, towers_of(module), parts_of(module, path), fold, *reports, before.columns.items)


def reuse(towers: Towers, items: Items, config: Config, device: torch.device) -> Trained:
    """Encode another catalog without training."""
    encoder = towers.item_encoder
    space, codes = encoder.content, towers.decoder.codes
    vectors, sids, entries, content = place(encoder, codes, items, config.content.model, device)
    if len(encoder.codebooks) > 0 and items.sid is not None:
        log.warning(
            "%s has a sid column, but the model learned SIDs of its own. Drop it unless they agree.", items.name
        )
    new = int((entries == 0).sum())
    if new and space.source == "events":
        log.warning("%d items of %s have neither content nor events, so the model cannot place them.", new, items.name)
    report = {
        "content": {"source": space.source, "width": space.width},
        "new_items": new,
        "sids": describe_sids(
            sids.to(workspace(2 * sids.nbytes, device)), codes, content if items.sid is None else None
        ),
    }
    return Trained(towers, vectors, sids, entries, report)


def _weights_file(model: Path) -> Path:
    """Every shard of a set holds all the weights."""
    return shard_path(model, 0) if is_set(model) and read_set(model) else model


def _inherit(earlier: Config, given: Config | None) -> Config:
    if given is None:
        return earlier
    content = dataclasses.replace(earlier.content, model=given.content.model or earlier.content.model)
    return dataclasses.replace(given, content=content, **{name: getattr(earlier, name) for name in _LEARNED})


def towers_of(module: Retriever) -> Towers | None:
    pipeline, features, item_encoder = module.pipeline, module.codec.features, module.item_encoder
    if pipeline.generator is None:
        return None
    assert features is not None
    assert pipeline.encoder is not None
    assert pipeline.ranker is not None
    assert pipeline.tasks is not None
    assert item_encoder is not None
    decoder = pipeline.generator.decoder.weights
    return Towers(features, pipeline.encoder, decoder, pipeline.ranker, pipeline.tasks, item_encoder)
