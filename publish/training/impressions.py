"""Impressions as training reads them: each after the history that its user had by then."""

from typing import NamedTuple

import numpy as np

from silvergrace.publish.tables.columns import Events, Impressions
from silvergrace.publish.training.histories import Spans, Validation, enumerate_runs

SKIPPED = 8  # impressions that the ranker sets against one event


class LabelledRows(NamedTuple):
    """The rows that teach the tasks, events and impressions alike, and the histories that they lie along."""

    histories: Spans
    keys: np.ndarray  # [rows], ascending: its place plus its user, so that a user's end is not the next one's start
    items: np.ndarray  # [rows]
    labels: dict[str, np.ndarray]

    def along(self, windows: Spans) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows along the windows: each one's window, how many of its events come before, and the row."""
        first = windows.starts + windows.users
        starts, ends = np.searchsorted(self.keys, [first, first + windows.sizes])
        runs, steps = enumerate_runs(ends - starts)
        rows = starts[runs] + steps
        return runs, self.keys[rows] - first[runs], rows


def training_impressions(events: Events, histories: Spans, holdout: bool) -> Impressions | None:
    """The impressions that lead up to a training event, and all those of a user who keeps no event back.

    Those that lead up to an event that is kept back stay out with it, or clicks would look rarer than they are.
    """
    shown = events.impressions
    if shown is None:
        return None
    ends = events.offsets[:-1].copy()
    ends[histories.users] += histories.sizes
    if not holdout:
        ends += ends == events.offsets[1:]
    shown = shown.keep(shown.places < ends[shown.users])
    return shown if len(shown.items) else None


def labelled_rows(events: Events, histories: Spans, shown: Impressions | None) -> LabelledRows:
    keys = np.arange(len(events.items)) + events.users()
    if shown is None:
        return LabelledRows(histories, keys, events.items, events.labels)
    keys, starts = np.concatenate([keys, shown.places + shown.users]), events.offsets[:-1]
    order, users = np.argsort(keys, kind="stable"), np.union1d(histories.users, shown.users)
    ends = starts.copy()
    ends[histories.users] += histories.sizes
    np.maximum.at(ends, shown.users, shown.places + 1)  # one more place, for those that follow a user's last event
    labels = {task: np.concatenate([values, shown.labels[task]])[order] for task, values in events.labels.items()}
    items = np.concatenate([events.items, shown.items])[order]
    return LabelledRows(Spans(events.items, users, starts[users], (ends - starts)[users]), keys[order], items, labels)


def skipped_items(shown: Impressions | None, requests: Validation) -> np.ndarray:
    """The last other items shown up to each request's event: int64 [requests, SKIPPED], padded with -1."""
    if shown is None:
        return np.zeros((len(requests), 0), np.int64)
    asking = requests.histories
    ends = np.searchsorted(shown.places + shown.users, asking.ends() + asking.users, side="right")
    rows = ends[:, None] - 1 - np.arange(SKIPPED)
    users, items = shown.users[rows.clip(min=0)], shown.items[rows.clip(min=0)].astype(np.int64)
    return np.where((rows >= 0) & (users == asking.users[:, None]) & (items != requests.targets[:, None]), items, -1)
