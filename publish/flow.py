"""The publish flow: read, train, compress, index, write, verify."""

import dataclasses
import logging
import os
import time
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from silvergrace.catalog.column_names import OWNERS
from silvergrace.catalog.columns import Items
from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.indexing.embedding.items import given_vectors
from silvergrace.indexing.strings import strings_of
from silvergrace.indexing.value import check_value
from silvergrace.layers.codec.strings import ValueTable
from silvergrace.layers.items.log_record import LogRecord
from silvergrace.live.times import VersionTimes
from silvergrace.machine.cores import within_cpu_limit
from silvergrace.machine.devices import choose_device
from silvergrace.machine.progress import stage
from silvergrace.publish.arguments import check_arguments, publish_times
from silvergrace.publish.compression.stage import check_compression, compress
from silvergrace.publish.config_file import config_to_dict, load_config, naming_the_config
from silvergrace.publish.custom.parts import CustomModule, ModuleSource, load_custom
from silvergrace.publish.custom.trials import check_custom
from silvergrace.publish.index.retriever import build_retriever
from silvergrace.publish.memory import check_memory, out_of_memory_refused
from silvergrace.publish.output.destination import check_out
from silvergrace.publish.output.sharding import split_rows
from silvergrace.publish.output.writing import ModelWriter
from silvergrace.publish.pretrained.flow import check_settings, prepare_decoder
from silvergrace.publish.pretrained.saved_model import SavedModel
from silvergrace.publish.reindex.earlier import (
    EarlierModel,
    as_content,
    find_former_items,
    limits_of,
    read_earlier,
    reuse,
)
from silvergrace.publish.reindex.folding import Edited
from silvergrace.publish.reindex.new_events import new_events
from silvergrace.publish.reindex.refresh import WarmStart, refresh
from silvergrace.publish.tables import Source, read_events, read_items, read_users
from silvergrace.publish.tables.dumps import declared_by
from silvergrace.publish.tables.targeting import compile_targeting, warn_of_case_between
from silvergrace.publish.training import distributed
from silvergrace.publish.training.checkpoint import Checkpoint
from silvergrace.publish.training.cleaning import clean_events
from silvergrace.publish.training.flow import train
from silvergrace.publish.training.loop import RunOptions
from silvergrace.publish.training.own_encoder import OwnEncoder, train_beside
from silvergrace.publish.training.provenance import describe_log
from silvergrace.publish.training.tally import tally_of
from silvergrace.publish.training.trained import FormerItems, TrainedModel

log = logging.getLogger("silvergrace")

FilePath = str | os.PathLike[str]


@out_of_memory_refused()
@within_cpu_limit()
@naming_the_config
def build(
    items: Source,
    *,
    out: FilePath,
    events: Source | None = None,
    users: Source | None = None,
    config: FilePath | Mapping[str, Any] | None = None,
    epochs: int | None = None,
    holdout: bool = False,
    from_model: FilePath | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    encoder: ModuleSource | None = None,
    ranker: ModuleSource | None = None,
    decoder: FilePath | None = None,
    catalog_as_of: str | datetime | None = None,
    shards: int = 1,
) -> dict[str, Any]:
    """Publish a catalog to the file `out`, and return its manifest. A file already there changes only on success.

    Tables are paths, Arrow tables or DataFrames. `config` is a TOML file or a mapping. `epochs` caps every training
    stage. `holdout` keeps each user's last event out of training. `from_model` gives the trained weights of an earlier
    artifact, and its config, into which `config` is merged; with `events` it goes on training, and with 0 `epochs`
    only counts them. `encoder` and `ranker` are your own modules, or TorchScript files of them; docs/models.md gives
    their protocol. `decoder` is a Hugging Face folder or name, as docs/decoders.md describes. `catalog_as_of` is when
    the items table was exported: with it, a host applies only its later upserts and deletes to this model. With several
    `shards`, `out` is a folder of that many files, and the result holds the set's `model_version` and the manifests of
    its `shards`.
    """
    items, edits = items if isinstance(items, Edited) else (items, None)
    times, began, out = publish_times(catalog_as_of, edits), time.monotonic(), Path(out)
    check_arguments(events, users, epochs, holdout, from_model, seed, shards)
    target, seed = choose_device(device), seed % 2**63
    options = RunOptions(epochs, holdout, seed, target)
    if not distributed.is_main():  # the other ranks only help to train
        if events is not None and from_model is not None:
            earlier = read_earlier(Path(from_model), config, None)
            catalog = read_items(items, earlier.refreshed())
            _refresh(catalog, events, users, earlier, find_former_items(earlier, catalog.ids), options, Checkpoint())
        elif events is not None:
            catalog, own = read_items(items, asked := load_config(config)), load_custom(encoder, None, {}, False)
            asked = declared_by(catalog.dump, asked)
            _train(catalog, events, users, asked, options, Checkpoint(), _encoder_of(own), decodes=decoder is None)
        return {}
    check_out(out, shards, [items, events, users, config, encoder, ranker])
    if from_model is None:
        earlier = EarlierModel(asked := load_config(config), asked)
    else:
        earlier = read_earlier(Path(from_model), config, edits and edits.edits)
    refreshing = from_model is not None and events is not None
    settings, layers, fold = earlier.refreshed() if refreshing else earlier.config, earlier.layers, earlier.fold
    own_decoder = earlier.pretrained if decoder is None else SavedModel(decoder)
    custom = load_custom(encoder, ranker, earlier.custom, layers is not None)
    trained = layers is not None or events is not None
    towers = trained and "encoder" not in custom  # ours, which then make the vectors
    if own_decoder is None:
        if "encoder" in custom and settings.compression.compresses:
            raise InputError(
                "the config, section [compression]: your encoder has no decoder to compress. Leave it out."
            )
        held = None if layers is None else settings.compression
        check_compression(earlier.asked.compression, held, events is not None)
    elif layers is not None and layers.decoder is not None:
        raise InputError(f"{from_model} was trained with a decoder of its own. Give --decoder with --events instead.")
    check_settings(own_decoder, settings, shards)
    earlier = earlier._replace(pretrained=None)  # whose weights need not be held beside those that replace them

    with stage("read", "Reading the items"):
        catalog = read_items(items, settings)
    log.info("Read %s items from %s.", f"{len(catalog.ids):,}", catalog.name)
    earlier.check_columns(catalog)
    settings = declared_by(catalog.dump, settings)
    times["publish"]["lacks"] = list(catalog.lacks)
    times["publish"] |= {"limits": limits_of(catalog), "owners": [one for one in OWNERS if one in catalog.attributes]}
    if fold is not None:
        if catalog.dump is not None:
            raise InputError(f"{catalog.name} is a dump. Leave out --fold: `dump --state` applies the edits itself.")
        with stage("fold", "Folding the edits"):
            catalog = fold.apply(catalog, VersionTimes.of(times), target)
    former = None if layers is None else find_former_items(earlier, catalog.ids)
    earlier = earlier._replace(known=())
    if "encoder" in custom and catalog.embedding is None:
        raise InputError(f"Your own encoder reads the items' vectors. Give {catalog.name} an embedding column.")
    if not towers:
        _warn_of_unused(settings, decodes=own_decoder is not None)
    rows = split_rows(catalog, shards) if shards > 1 else []
    check_memory(catalog, settings, towers, target, shards)
    check_custom(custom, catalog, settings, towers, target)
    check_value(catalog, settings, trained)
    with stage("rules", "Compiling the rules"):  # before training, so that a bad rule is reported at once
        rules = compile_targeting(catalog, settings)
    pretrained = None if own_decoder is None else prepare_decoder(own_decoder, catalog, settings, towers, target)
    if pretrained is not None and custom and not pretrained.searchable:
        raise InputError(f"Your own {min(custom)} reads the items' vectors. Give {catalog.name} an embedding column.")
    checkpoint = Checkpoint(Path(f"{out}.checkpoint"))
    source: TrainedModel | Tensor
    report, compression = earlier.training, earlier.compression
    if (
        former is not None
        and events is not None
        and (refreshed := _refresh(catalog, events, users, earlier, former, options, checkpoint))
    ):
        source, report, compression = refreshed
    elif layers is not None:
        with stage("vectors", "Encoding the items"):
            source = dataclasses.replace(reuse(layers, catalog, settings, target), former=former)
        report = {**(report or {}), **source.report}
    elif events is not None:
        source, report, compression = _train(
            catalog, events, users, settings, options, checkpoint, _encoder_of(custom), rules.values, not pretrained
        )
    elif pretrained is not None and not pretrained.searchable:
        source = torch.zeros(len(catalog.ids), 1)
    else:
        source = given_vectors(catalog)

    modes = ["hybrid", "ann", "generative"] if towers or pretrained else ["ann"]
    common = times | {
        "modes": modes if pretrained is None or pretrained.searchable else ["generative"],
        "own_parts": {"decoder": pretrained.model.report} if pretrained else {},
        "config": config_to_dict(settings),
        "training": report,
        "compression": compression,
    }
    writer = ModelWriter(settings, custom, common, began, seed, target)
    catalog = dataclasses.replace(catalog, embedding=None)
    if rows:
        del rules  # each shard compiles its own
        manifest = writer.write_shards(catalog, source, rows, out)
    else:
        built = build_retriever(catalog, rules, source, settings, seed, target, custom, None, pretrained)
        catalog = dataclasses.replace(catalog, text=None)
        del source, rules  # frees memory for the file, which is loaded beside the module to be checked
        manifest = writer.write(built, catalog, out)
    checkpoint.discard()
    return manifest


def _encoder_of(custom: Mapping[str, CustomModule]) -> OwnEncoder | None:
    return (own.tokenizer, own.part) if (own := custom.get("encoder")) else None


def _warn_of_unused(settings: Config, decodes: bool) -> None:
    """Names the settings that do nothing in a model without our towers, which `decodes` by the user's decoder."""
    if not decodes and (settings.retrieval.tree or settings.sid.method != "residual"):
        log.warning("retrieval.tree and sid.method are not used: without our towers, there is no decoder.")
    for name in ("model", "columns"):
        if getattr(settings.content, name):
            log.warning("content.%s is not used: without our towers, the embedding is the retrieval vector.", name)
    if settings.trend.half_lives:
        log.warning("trend.half_lives is not used: trend is learned with our towers.")


def _train(
    catalog: Items,
    events: Source,
    users: Source | None,
    settings: Config,
    options: RunOptions,
    checkpoint: Checkpoint,
    encoder: OwnEncoder | None,
    rule_values: ValueTable | None = None,
    decodes: bool = True,
) -> tuple[TrainedModel, dict[str, Any], dict[str, Any] | None]:
    """The model, and the reports of its training and compression. `rule_values` are those that the rules name.

    Unless it `decodes`, the decoder and the `sid` column are the user's, and training has nothing to do with either.
    """
    if decodes := decodes and encoder is None:
        settings.retrieval.beam_widths(settings.sid.levels if catalog.sid is None else catalog.sid.shape[1])
    catalog = catalog if decodes else dataclasses.replace(catalog, sid=None)
    history = read_events(events, catalog, settings, settings.ranker.tasks)
    record = LogRecord(tally_of(history, catalog.ids)) if history.timed and not options.holdout else None
    history = clean_events(history)
    attributes = None if users is None else read_users(users, settings)
    if attributes is not None and rule_values is not None:
        warn_of_case_between(rule_values, attributes)
    if encoder is None:
        trained = train(catalog, history, attributes, settings, options, checkpoint, decodes)
    else:
        trained = train_beside(encoder, catalog, history, attributes, settings, options)
    trained = trained.with_layers(record=record)
    report, compression = {**trained.report, "log": describe_log(history, catalog.ids, options.holdout)}, None
    if settings.compression.compresses and decodes:
        with stage("compression", "Compressing the decoder"):
            trained, compression = compress(trained, settings, options)
    return trained, report, compression


def _refresh(
    catalog: Items,
    events: Source,
    users: Source | None,
    earlier: EarlierModel,
    former: FormerItems,
    options: RunOptions,
    checkpoint: Checkpoint,
) -> tuple[TrainedModel, dict[str, Any], dict[str, Any] | None] | None:
    """As `_train`, from the earlier model's weights. None if the log has no new event."""
    settings, layers, report = earlier.refreshed(), earlier.layers, earlier.training
    assert layers is not None
    assert report is not None
    catalog = as_content(catalog if layers.decoder else dataclasses.replace(catalog, sid=None), layers.item_encoder)
    untimed, recount = report["log"]["latest"] is None, not len(layers.ranker.summary.totals)
    rows = read_events(events, catalog, settings, settings.ranker.tasks, untimed, strings_of(layers.item_encoder.ids))
    longest, trains = settings.encoder.max_history, options.epochs != 0
    given = new_events(rows, catalog.ids, report["log"], layers.record, longest, recount=recount, trains=trains)
    if not given.marks().any():
        log.warning("%s has no event that is new to the earlier model, whose weights and counts stay.", rows.name)
        return None
    start = WarmStart(layers, report, former, earlier.version, _encoder_of(earlier.custom))
    attributes = None if users is None else read_users(users, settings)
    trained = refresh(catalog, given, attributes, start, settings, options, checkpoint)
    compression = earlier.compression
    if settings.compression.compresses and options.epochs != 0 and layers.decoder:
        with stage("compression", "Compressing the decoder"):
            trained, compression = compress(trained, settings, options)
    return trained, trained.report, compression
