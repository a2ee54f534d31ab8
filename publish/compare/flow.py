"""The comparison's flow: check what the model learned from, replay the held-out events, measure, write."""

import dataclasses
import json
import logging
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from silvergrace.errors import InputError
from silvergrace.indexing.strings import rows_in, strings_of
from silvergrace.live.engine import LiveEngine
from silvergrace.machine.progress import stage
from silvergrace.publish.compare.arms import SERVED, K, Results, arms_of, replay
from silvergrace.publish.compare.baselines import best_trend, run_baselines
from silvergrace.publish.compare.cases import CaseBuilder, Cases, slice_targets
from silvergrace.publish.compare.page import render
from silvergrace.publish.compare.protocols import Scored, events_between, last_events
from silvergrace.publish.compare.report import AGAINST, DECIDING, measure
from silvergrace.publish.config_file import load_config
from silvergrace.publish.output.destination import check_writable
from silvergrace.publish.tables import Items, Source, read_events, read_users
from silvergrace.publish.training.cleaning import clean_events
from silvergrace.publish.training.metrics import CONFIDENCE
from silvergrace.publish.training.provenance import check_trained_before
from silvergrace.text.times import moment, to_seconds

log = logging.getLogger("silvergrace")

MOST_RATIO = 10  # so that 98 is not taken for a share


def compare(
    model: Path,
    events: Source,
    *,
    out: Path,
    users: Source | None = None,
    exclude_seen: bool = False,
    validation: bool = False,
    after: str | float | None = None,
    until: str | float | None = None,
    against: Path | None = None,
    fail_below: float | None = None,
    device: str | torch.device | None = None,
) -> dict[str, Any]:
    """Writes the report to the folder `out`, and returns it. The arguments are the command's options."""
    begin, end = _check_options(validation, after, until, against, fail_below)
    check_writable(out, out)
    paths = [model] if against is None else [model, against]
    engines = [_load(path, device, begin) for path in paths]
    models = [
        Scored(str(path), one.manifest["training"], strings_of(one.module.codec.ids))
        for path, one in zip(paths, engines)
    ]
    engine, manifest, (name, training, ids) = engines[0], engines[0].manifest, models[0]

    settings = load_config(manifest["config"])
    untimed = training is not None and training.get("log", {}).get("latest") is None
    settings = dataclasses.replace(settings, training=dataclasses.replace(settings.training, weights=None))
    rows = read_events(events, _catalog(ids, name), settings, by_position=untimed)
    history, attributes = clean_events(rows), None if users is None else read_users(users, settings)
    builder = CaseBuilder(history, ids, attributes, exclude_seen, manifest["catalog_as_of"])
    cases, sampled, uses = (
        last_events(builder, rows, models, validation) if begin is None else events_between(builder, models, begin, end)
    )
    user_count = len(cases) if cases.users is None else len(np.unique(cases.users))
    log.info("Replaying %s of %s users.", f"{user_count:,}", f"{len(history.user_ids):,}")

    with stage("baselines", "Scoring every item"):
        half_life, trend = (None, None) if begin is None else best_trend(engine, cases, history, begin)
        baselines = run_baselines(engine, cases, trend)
    results = {}
    for arm in arms_of(engine):
        with stage(arm, f"Replaying {arm}"):
            results[arm] = replay(engine, cases, arm)
    unfair = _unfair_arms(uses[0])
    if against is not None:
        with stage(AGAINST, f"Replaying {against.name}"):
            numbers = pa.concat_arrays([ids, history.former_ids])
            results[AGAINST] = _replay_other(engines[1], cases, models[1].ids, numbers)
        unfair += [AGAINST] if "hybrid" in _unfair_arms(uses[1]) else []

    protocol = {
        "events": Path(history.name).name,
        "scored": "later" if begin is not None else "validation" if validation else "last",
        "after": None if begin is None else moment(begin),
        "until": moment(end) if end < math.inf else None,
        "learned_from_scored": any(uses[0].values()),
        "learned": uses[0],
        "unfair_arms": unfair,
        "exclude_seen": exclude_seen,
        "cleaning": history.report,
        "users": user_count,
        "users_in_log": len(history.user_ids),
        "sampled": sampled,
        "requests": len(cases),
        "users_with_attributes": _count_users(cases, [bool(request["user"]) for request in cases.requests]),
        "targets": len(cases.targets),
        "targets_not_in_catalog": int((cases.targets >= len(ids)).sum()),
        "eligible_targets": int(baselines.reachable.sum()),
        "time": "event" if history.timed else manifest["catalog_as_of"],
        "trending_half_life_s": half_life,
        "k": K,
        "confidence": CONFIDENCE,
        "deciding_metric": DECIDING,
        "device": torch.cuda.get_device_name(engine.device) if engine.device.type == "cuda" else "cpu",
        "backend": engine.backend,
    }
    item_encoder = engine.module.item_encoder
    new = None if item_encoder is None else rows_in(item_encoder.ids, ids).numpy() < 0
    slices = slice_targets(cases, baselines.eligible, new)
    figures = measure(results | baselines.arms, cases, baselines.eligible, slices, unfair)
    report = {
        "model": _describe(model, engine),
        "against": None if against is None else _describe(against, engines[1]) | _gate(figures["arms"], fail_below),
        "protocol": protocol,
        "warnings": _warnings(protocol, [one.manifest for one in engines]),
        **figures,
    }
    for warning in report["warnings"]:
        log.warning("%s", warning)
    _write(out, {"report.json": json.dumps(report, indent=1, allow_nan=False) + "\n", "report.html": render(report)})
    return report


def _check_options(
    validation: bool, after: object, until: object, against: Path | None, fail_below: float | None
) -> tuple[float | None, float]:
    """The seconds of `after`, and of `until` or infinity."""
    if after is None and until is not None:
        raise InputError("--until ends the span that --after begins. Give --after too.")
    if after is not None and validation:
        raise InputError("--after and --validation each choose the events to score. Give one of them.")
    if fail_below is not None and against is None:
        raise InputError("--fail-below is a share of another model's figure. Name that model with --against.")
    if fail_below is not None and not 0 < fail_below < MOST_RATIO:
        raise InputError(
            f"--fail-below is a share, such as 0.98 for 98%, above 0 and below {MOST_RATIO}; not {fail_below:g}."
        )
    times = {}
    for option, value in {"--after": after, "--until": until}.items():
        try:
            times[option] = math.inf if value is None else to_seconds(value)
        except InputError as error:
            raise InputError(f"{option}: {error}") from None
    if until is not None and times["--until"] <= times["--after"]:
        raise InputError(f"--until must be later than --after, which is {moment(times['--after'])}.")
    return None if after is None else times["--after"], times["--until"]


def _load(path: Path, device: str | torch.device | None, after: float | None) -> LiveEngine:
    engine = LiveEngine(path, device)
    manifest = engine.manifest
    if manifest["shard"] is not None:
        raise InputError(
            f"{path} is one shard, and the events name items of all. Compare the whole catalog as one file: "
            f"`silvergrace publish --items FILE --from {path}` makes it without training."
        )
    if manifest["training"] is None and not {"encoder", "decoder"} & manifest["own_parts"].keys():
        raise InputError(
            f"{path} was published without events or a user encoder, so it cannot answer a history. Publish it with "
            "--events, --encoder or --decoder."
        )
    if manifest["training"] is not None and after is not None:
        check_trained_before(str(path), manifest["training"], after)
    return engine


def _replay_other(engine: LiveEngine, cases: Cases, its_ids: pa.Array, ids: pa.Array) -> Results:
    """The results of another model's default mode, numbered as `ids`. Items that those lack come after them."""
    found = replay(engine, cases, arms_of(engine)[0])
    numbers = pc.index_in(its_ids, ids).fill_null(-1).to_numpy()
    numbers = np.where(numbers < 0, len(ids) + np.arange(len(numbers)), numbers)
    return Results(np.where(found.rows < 0, -1, numbers[found.rows]).astype(np.int32), None, found.latency_ms)


def _count_users(cases: Cases, requests: list[bool]) -> int:
    return sum(requests) if cases.users is None else len(np.unique(cases.users[requests]))


def _describe(path: Path, engine: LiveEngine) -> dict[str, Any]:
    return {"file": path.name, "version": engine.manifest["model_version"], "items": engine.module.codec.ids.size()}


def _gate(arms: Mapping[str, Any], fail_below: float | None) -> dict[str, Any]:
    """The default mode's deciding figure as a share of the other model's, and whether that is enough."""
    ours, theirs = next(iter(arms.values()))[DECIDING], arms[AGAINST][DECIDING]
    # A model that found nothing has shown nothing, as when neither knows the items of the scored events.
    passed = None if fail_below is None else ours > 0 and ours >= fail_below * theirs
    return {"ratio": ours / theirs if theirs else None, "fail_below": fail_below, "passed": passed}


def _catalog(ids: pa.Array, name: str) -> Items:
    """The model's items with their ids alone, which are all that reading events needs. An event's item is its row."""
    endless = np.broadcast_to(np.inf, len(ids))
    return Items(ids, None, None, None, None, -endless, endless, {}, name, lambda row, field: name)


def _unfair_arms(uses: Mapping[str, bool]) -> list[str]:
    """The arms that were trained on the scored events."""
    if uses.get("trained_retrievers"):
        return [*SERVED, "exact"]
    return [arm for arm in SERVED if arm != "ann_unranked" and uses.get("trained_ranker")]  # it teaches the decoder


def _warnings(protocol: Mapping[str, Any], manifests: list[dict[str, Any]]) -> list[str]:
    found = [
        f"The {part} is your own. Check that it was not trained on these events, as the file cannot tell."
        for part in ("ranker", "encoder", "decoder")
        if any(part in manifest["own_parts"] for manifest in manifests)
    ]
    if unfair := ", ".join(protocol["unfair_arms"]):
        found.append(f"These arms were trained on the validation events, so their figures are too high: {unfair}.")
    reads_users = any((manifest["training"] or {}).get("user_features") for manifest in manifests)
    if reads_users and not protocol["users_with_attributes"]:
        found.append("The model reads user attributes, and no replayed user has any. Give them with --users.")
    if lacking := protocol["targets_not_in_catalog"]:
        found.append(
            f"{lacking:,} of {protocol['targets']:,} held-out items are not in the model's catalog, and are its misses."
        )
    if missing := protocol["targets"] - lacking - protocol["eligible_targets"]:
        found.append(
            f"{missing:,} of {protocol['targets']:,} held-out items were out of flight, not targeted at their user or "
            "excluded. They are misses in every arm of the model."
        )
    return found


def _write(out: Path, files: Mapping[str, str]) -> None:
    """Writes the files. An earlier report stays until all of this one is on the disk."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".comparing-", dir=out) as partial:
        for name, text in files.items():
            Path(partial, name).write_text(text, encoding="utf-8", errors="backslashreplace")
        for name in files:
            Path(partial, name).replace(out / name)
