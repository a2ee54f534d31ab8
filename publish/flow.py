"""The publish flow: read, train, compress, bake, write, verify."""

import dataclasses
import functools
import logging
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from silvergrace import artifact
from silvergrace.artifact.set_writer import check_replaceable
from silvergrace.config import Config
from silvergrace.devices import choose_device
from silvergrace.errors import InputError
from silvergrace.indexing.eligibility import compile_rules
from silvergrace.indexing.value import check_value
from silvergrace.items.placing import own_vectors
from silvergrace.items.records import Items
from silvergrace.layers.retriever import Retriever
from silvergrace.progress import stage
from silvergrace.publish import replicas
from silvergrace.publish.comparison.provenance import describe_log
from silvergrace.publish.compression.stage import check_compression, compress
from silvergrace.publish.config_file import config_to_dict, load_config
from silvergrace.publish.destination import check_writable
from silvergrace.publish.folding import Edited, Folder
from silvergrace.publish.memory import check_memory, out_of_memory_refused
from silvergrace.publish.output import Output
from silvergrace.publish.own_parts import ModuleSource, parts_of, take_parts
from silvergrace.publish.own_trials import try_parts
from silvergrace.publish.sharding import split_rows
from silvergrace.publish.tables import Source, read_events, read_items, read_users
from silvergrace.publish.training import Checkpoint, Towers, Trained, reuse, train
from silvergrace.shards import is_set, read_set, shard_path
from silvergrace.times import to_seconds

log = logging.getLogger("silvergrace")

FilePath = str | os.PathLike[str]
_LEARNED = ("sid", "encoder", "decoder", "compression", "ranker", "training")  # these describe the weights


@out_of_memory_refused()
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
    catalog_as_of: str | datetime | None = None,
    shards: int = 1,
) -> dict[str, Any]:
    """Publish a catalog to the file `out`, and return its manifest. A file already there changes only on success.

    Tables are paths, Arrow tables or DataFrames. `config` is a TOML file or a mapping. `epochs` caps every training
    stage. `holdout` keeps each user's last event out of training. `from_model` gives the trained weights of an earlier
    artifact, and its config if none is given here. `encoder` and `ranker` are your own modules, or TorchScript files
    of them; docs/models.md gives their protocol. `catalog_as_of` is when the items table was exported, by default
    now: a host applies only its later upserts and deletes to this model. With several `shards`, `out` is a folder of
    that many files, and the result holds the set's `model_version` and the manifests of its `shards`.
    """
    as_of, out = _table_time(catalog_as_of), Path(out)
    items, changes = items if isinstance(items, Edited) else (items, None)
    _check_arguments(events, users, epochs, holdout, from_model, seed, shards)
    target, seed = choose_device(device), seed % 2**63
    settings, towers, report, own = load_config(config), None, None, {}
    learn = functools.partial(_learn, users=users, epochs=epochs, holdout=holdout, seed=seed, device=target)
    if not replicas.leads():  # the other ranks only help to train
        if events is not None:
            learn(read_items(items, settings.columns.items), events, settings, checkpoint=Checkpoint())
        return {}
    _check_out(out, shards, [items, events, users, config, encoder, ranker])
    times, folder = {"catalog_as_of": as_of}, None
    asked, compression = settings.compression, None
    if from_model is not None:
        manifest, module = artifact.read(_weights_file(Path(from_model)))
        settings = _inherit(load_config(manifest["config"]), None if config is None else settings)
        towers, report, compression = _towers(cast(Retriever, module)), manifest["training"], manifest["compression"]
        own = parts_of(cast(Retriever, module), from_model)
        if changes is not None:
            if catalog_as_of is None:  # only a folded model's table is older than its catalog
                as_of = to_seconds(manifest.get("table_as_of", manifest["catalog_as_of"]))
            folder = Folder(changes, as_of, cast(Retriever, module), settings)
            times = {"catalog_as_of": folder.until, "table_as_of": as_of}
        del module  # the earlier catalog may be as large as this one
    check_compression(asked, None if towers is None else settings.compression, events is not None)
    trained = towers is not None or events is not None
    own = take_parts(encoder, ranker, own, trained)

    with stage("read", "Reading the items"):
        catalog = read_items(items, settings.columns.items)
    log.info("Read %s items from %s.", f"{len(catalog.ids):,}", catalog.name)
    if folder is not None:
        with stage("fold", "Folding the edits"):
            catalog = folder.fold(catalog, target)
    rows = split_rows(catalog, shards) if shards > 1 else []
    check_memory(catalog, settings, trained, target, shards)
    try_parts(own, catalog, settings, trained, target)
    check_value(catalog, settings, trained)
    with stage("rules", "Compiling the rules"):  # before training, so that a bad rule is reported at once
        rules = compile_rules(catalog, settings)
    checkpoint = Checkpoint(Path(f"{out}.checkpoint"))
    source: Trained | Tensor
    if towers is not None:
        with stage("vectors", "Encoding the items"):
            source = reuse(towers, catalog, settings, target)
        report = {**(report or {}), **source.report}
    elif events is not None:
        source, report, compression = learn(catalog, events, settings, checkpoint=checkpoint)
    else:
        source = own_vectors(catalog)
        if settings.retrieval.tree or settings.sid.method != "residual":
            log.warning("retrieval.tree and sid.method are not used: without events, there is no decoder.")
        if settings.content.model is not None:
            log.warning("content.model is not used: without events, the embedding column is the retrieval vector.")

    common = {name: _written(seconds) for name, seconds in times.items()} | {
        "modes": ["hybrid", "ann", "generative"] if isinstance(source, Trained) else ["ann"],
        "config": config_to_dict(settings),
        "training": report,
        "compression": compression,
    }
    output = Output(settings, own, common, seed, target)
    catalog = dataclasses.replace(catalog, embedding=None)
    if rows:
        del rules  # each shard compiles its own
        manifest = output.write_shards(catalog, source, rows, out)
    else:
        baked = output.bake(catalog, rules, source)
        catalog = dataclasses.replace(catalog, text=None)
        del source, rules  # makes room for the file, which is loaded beside the module to be checked
        manifest = output.write(baked, catalog, out)
    checkpoint.discard()
    return manifest


def _learn(
    catalog: Items,
    events: Source,
    settings: Config,
    *,
    users: Source | None,
    epochs: int | None,
    holdout: bool,
    seed: int,
    device: torch.device,
    checkpoint: Checkpoint,
) -> tuple[Trained, dict[str, Any], dict[str, Any] | None]:
    """Also gives the reports of training and of compression."""
    settings.retrieval.beam_widths(settings.sid.levels if catalog.sid is None else catalog.sid.shape[1])
    history = read_events(events, catalog, settings.columns.events, settings.ranker.tasks)
    people = None if users is None else read_users(users, settings.columns.users, settings.user_attributes)
    trained = train(
        catalog,
        history,
        people,
        settings,
        epochs=epochs,
        seed=seed,
        holdout=holdout,
        device=device,
        checkpoint=checkpoint,
    )
    report, compression = {**trained.report, "log": describe_log(history, catalog.ids, holdout)}, None
    if settings.compression.compresses:
        with stage("compression", "Compressing the decoder"):
            trained, compression = compress(trained, settings, epochs, seed, device)
    return trained, report, compression


def _table_time(given: object) -> float:
    now = datetime.now(UTC).timestamp()
    try:
        seconds = now if given is None else to_seconds(given)
    except InputError as error:
        raise InputError(f"--catalog-as-of: {error}") from None
    if not 0 <= seconds <= now:
        raise InputError(
            f"--catalog-as-of: {given} is {'in the future' if seconds > now else 'before 1970'}. Give the time when "
            f"the items table was exported. It is now {_written(now)}, and a time with no zone is UTC."
        )
    return seconds


def _written(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def _check_arguments(
    events: object, users: object, epochs: object, holdout: bool, from_model: object, seed: object, shards: object
) -> None:
    if epochs is not None and (type(epochs) is not int or epochs < 1):
        raise InputError(f"epochs must be a whole number of at least 1, not {epochs!r}.")
    if type(shards) is not int or shards < 1:
        raise InputError(f"shards must be a whole number of at least 1, not {shards!r}.")
    if type(seed) is not int:
        raise InputError(f"seed must be a whole number, not {seed!r}.")
    if from_model is not None and events is not None:
        raise InputError("--from indexes a catalog without training, so it reads no events. Give one or the other.")
    if events is None and (users is not None or holdout):
        raise InputError("--users and --holdout are for training. Give --events too, or leave them out.")


def _check_out(out: Path, shards: int, inputs: list[object]) -> None:
    """Before any work, as training may take hours."""
    if shards > 1:
        check_replaceable(out)
    elif is_set(out):
        raise InputError(f"{out} is a set of shards. Give --shards to replace it, or another name for one file.")
    elif out.is_dir():
        raise InputError(f"{out} is a folder. Give a file's name, such as {out / 'model.pt'}.")
    paths = [source for source in inputs if isinstance(source, str | os.PathLike) and os.path.exists(source)]
    if out.exists() and any(out.samefile(path) for path in paths):
        raise InputError(f"{out} is one of the inputs. Write the model to another file.")
    check_writable(out, out.parent)


def _weights_file(model: Path) -> Path:
    """Every shard of a set holds all the weights."""
    return shard_path(model, 0) if is_set(model) and read_set(model) else model


def _inherit(earlier: Config, given: Config | None) -> Config:
    if given is None:
        return earlier
    content = dataclasses.replace(earlier.content, model=given.content.model or earlier.content.model)
    return dataclasses.replace(given, content=content, **{name: getattr(earlier, name) for name in _LEARNED})


def _towers(module: Retriever) -> Towers | None:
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
