"""The stages that a first training and a refresh share: the towers, the ranker, the decoder and the tasks."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from silvergrace.config import Config
from silvergrace.indexing.embedding.content import describe_content
from silvergrace.layers.generative.decoder import Decoder
from silvergrace.layers.ranking.event_summary import EventSummary
from silvergrace.layers.ranking.ranker import Ranker
from silvergrace.layers.ranking.tasks import TaskHeads
from silvergrace.layers.towers.item_encoder import ContentSpace
from silvergrace.publish.tables.columns import Events, Impressions, Users
from silvergrace.publish.training import distributed
from silvergrace.publish.training.checkpoint import Checkpoint
from silvergrace.publish.training.distillation import DistillationData, fit_decoder
from silvergrace.publish.training.event_summary import EarlierSummary, summarize
from silvergrace.publish.training.features import FEATURE_CLASSES, Features, build_features
from silvergrace.publish.training.frozen_towers import FrozenTowers
from silvergrace.publish.training.histories import Spans, cut_windows
from silvergrace.publish.training.impressions import LabelledRows, labelled_rows, skipped_items, training_impressions
from silvergrace.publish.training.loop import VALIDATION_REQUESTS, RunOptions, Schedule, fit
from silvergrace.publish.training.ranking import fit_ranker
from silvergrace.publish.training.significance import UserProfiles
from silvergrace.publish.training.splits import Split
from silvergrace.publish.training.tasks import fit_tasks
from silvergrace.publish.training.two_tower import TwoTowerModel
from silvergrace.rules.values import fold

WARM_EPOCHS, WARM_RATE = 1 / 6, 0.5  # of a first training's, for weights that have been trained already


@dataclass
class Stages:
    """One run over a log, whose stages add to `report`. With `earlier` counts it is a refresh."""

    events: Events
    split: Split
    config: Config
    options: RunOptions
    random: np.random.Generator
    checkpoint: Checkpoint
    earlier: EarlierSummary | None = None
    report: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def windows(self) -> Spans:
        return self._cut(self.split.learned)

    @functools.cached_property
    def labelled(self) -> LabelledRows:
        return labelled_rows(self.events, self.split.learned, self.impressions(self.split.learned))

    def impressions(self, histories: Spans) -> Impressions | None:
        return training_impressions(self.events, histories, self.options.holdout)

    def open_checkpoint(self, settings: object, *arrays: np.ndarray | None) -> None:
        """Resumes a run that had the same log and arguments, and the same `settings` and `arrays` besides."""
        config, events = self.config, self.events
        sections = config.sid, config.encoder, config.decoder, config.training, config.trend, config.ranker
        inputs = events.items, events.offsets, events.times, events.positions, events.weights, *arrays
        self.checkpoint.open((sections, self.options[:3], settings), *(one for one in inputs if one is not None))

    def towers_and_ranker(self, model: TwoTowerModel, start: Ranker | None = None) -> tuple[FrozenTowers, Ranker]:
        """Trains the towers, then the ranker on events that they have not seen, and then the towers on the latest."""
        (first, validation, latest, *_), trend, refresh = self.split, model.trend, self.earlier is not None
        if trend is not None and latest is not None:  # as a model serves with the trend that it was published with
            model.trend = trend._replace(
                periods=trend.periods.clip(max=trend.periods[validation.histories.ends()].min())
            )
        schedule = self._schedule("Towers", refresh)
        self.report |= fit(model, self._cut(first), validation, schedule, self.random, self.checkpoint)
        if latest is not None and not refresh:
            later = validation[:VALIDATION_REQUESTS]
            model.temperature = distributed.broadcast(lambda: model.frozen().calibrate(later))

        towers = model.frozen()
        ranker = self.ranker(towers, start)
        if latest is None:
            return towers, ranker
        model.trend, schedule = trend, self._schedule("Catching up", True)
        fit(model, self._cut(latest), validation[:0], schedule, self.random, self.checkpoint)
        return model.frozen(), ranker

    def ranker(self, towers: FrozenTowers, start: Ranker | None = None) -> Ranker:
        (first, validation, latest, *_), refresh = self.split, self.earlier is not None
        hidden, epochs = self.config.ranker.hidden, self._epochs(self.config.ranker.epochs, refresh)
        summary, skipped = self.summary(towers.entries, first), skipped_items(self.events.impressions, validation)
        ranker, report = fit_ranker(towers, summary, validation, skipped, hidden, epochs, start, latest is not None)
        if report["learned"] or not refresh:
            self.report["ranker"] = report
        # Counted only now, as until here they were the answers. They are the newest events, and tell the most.
        ranker.summary = self.summary(towers.entries, self.split.counted)
        return ranker

    def features(self, users: Users | None, content: Tensor) -> Features:
        """Chooses a new model's user features. `content` [items, any] tells whether they bear on the events."""
        events, labelled = self.events, self.labelled
        profiles = functools.partial(UserProfiles, self.split.learned, content, labelled, len(events.user_ids))
        texts = {fold(name) for name, kind in self.config.user_attributes.items() if kind == "text"}
        choose = functools.partial(build_features, users, events, labelled.histories.users, profiles, texts)
        return distributed.broadcast(choose, *FEATURE_CLASSES)

    def describe(self, features: Features, space: ContentSpace, new_items: int) -> dict[str, Any]:
        """What a new model's report says before any stage has run."""
        return {
            "holdout": self.options.holdout,
            "seed": self.options.seed,
            "users": len(self.split.learned),
            "events": int(self.split.learned.sizes.sum()),
            "validation_events": len(self.split.validation),
            "user_features": features.layer.count,
            "user_attributes": features.report,
            "cleaning": self.events.report,
            "content": describe_content(space),
            "new_items": new_items,
        }

    def summary(self, entries: Tensor, histories: Spans) -> EventSummary:
        """Counts the events. A refresh adds only those that the earlier model has not counted."""
        if (earlier := self.earlier) is not None:
            histories = dataclasses.replace(histories, weights=earlier.events.weights)
            return summarize(histories, entries, training_impressions(earlier.events, histories, False), earlier)
        rates = self.impressions(self.split.first) is not None  # for all summaries or none
        return summarize(histories, entries, self.impressions(histories) if rates else None)

    def distillation(self, towers: FrozenTowers, ranker: Ranker, sids: Tensor) -> DistillationData:
        learned = ranker.eval().requires_grad_(False) if self.report["ranker"]["learned"] else None
        return DistillationData(towers, learned, sids.to(towers.vectors.device), self.windows, self.split.validation)

    def decoder(self, data: DistillationData, codes: list[int], start: Decoder | None = None) -> Decoder:
        config, warm = self.config, start is not None
        epochs, pace = self._epochs(config.decoder.epochs, warm), WARM_RATE if warm else 1
        decoder, self.report["decoder"] = fit_decoder(
            data, codes, config, epochs, self.random, self.checkpoint, start, pace
        )
        if config.compression.compresses:  # which may be refused, and then tried with other settings
            self.checkpoint.write()
        return decoder

    def tasks(self, towers: FrozenTowers, start: TaskHeads | None = None) -> TaskHeads:
        self.checkpoint.close()  # as this last stage saves nothing
        epochs = self._epochs(self.config.ranker.epochs, start is not None)
        tasks, self.report["tasks"] = fit_tasks(towers, self.labelled, self.config.ranker.hidden, epochs, start)
        return tasks

    def _cut(self, histories: Spans) -> Spans:
        return cut_windows(histories, self.config.encoder.max_history)

    def _epochs(self, full: int, warm: bool) -> int:
        told = self.earlier is not None and self.options.epochs is not None  # which may ask a refresh for more
        return self.options.capped(math.ceil(full * WARM_EPOCHS) if warm and not told else full)

    def _schedule(self, name: str, warm: bool) -> Schedule:
        config = self.config.training
        rate = config.learning_rate * (WARM_RATE if warm else 1)
        return Schedule(name, self._epochs(config.epochs, warm), config.patience, config.batch_events, rate)
