from dataclasses import replace

import numpy as np
import pytest

from silvergrace.config import Config
from silvergrace.indexing.strings import strings_of
from silvergrace.publish.training.histories import enumerate_runs
from silvergrace.publish.training.splits import split_log
from tests.histories import catalog, event_log, fit

RANDOM = np.random.default_rng(0)
TIMES = np.sort(RANDOM.integers(10_000, size=(2000, 5)), 1).astype(float)
ITEMS = (TIMES // 200 + RANDOM.integers(3, size=TIMES.shape)).astype(int)  # the last are new in the latest span


def split(times=TIMES, items=ITEMS, holdout=False, new=None, **fields):
    events = replace(event_log(items, times.tolist()), timed=True, **fields)
    return events, split_log(events, Config(), items.max() + 1, holdout, True, np.random.default_rng(0), new)


def learned(spans):
    runs, steps = enumerate_runs(spans.sizes)
    places = spans.starts[runs] + steps
    return places if spans.weights is None else places[spans.weights[places] > 0]


@pytest.mark.parametrize("after", [None, 5000])
def test_the_latest_span_validates_and_is_then_caught_up_on(after):
    new = None if after is None else TIMES.ravel() > after
    events, (first, validation, latest, final, counted) = split(new=new)
    given = np.arange(TIMES.size) if new is None else np.flatnonzero(new)
    start = events.times[validation.histories.ends()].min()
    assert learned(first).tolist() == given[events.times[given] < start].tolist()
    assert len(learned(first)) == pytest.approx(0.9 * len(given), rel=0.01)
    met = np.isin(events.items, events.items[events.times < start])
    assert not met.all()
    assert sorted(validation.targets) == sorted(events.items[(events.times >= start) & met])
    assert (validation.histories.starts == events.offsets[validation.histories.users]).all()
    assert set(np.flatnonzero(events.times >= start)) < set(learned(latest)) < set(given)
    assert learned(final).tolist() == learned(counted).tolist() == given.tolist()


@pytest.mark.parametrize(
    "arguments",
    [
        {"times": TIMES // 5000},
        {"times": TIMES[:100], "items": ITEMS[:100]},
        {"holdout": True},
        {"weights": (TIMES.ravel() < 5000).astype(np.float32)},
    ],
    ids=["coarse times", "few users", "holdout", "weightless end"],
)
def test_no_span_is_kept_back_where_none_fits(arguments):
    _, found = split(**arguments)
    assert found.latest is None
    assert not np.isin(found.validation.histories.ends(), learned(found.learned)).any()


def test_a_basket_is_followed_by_any_item_of_the_next_but_never_by_one_that_is_kept_back():
    _, found = split(np.array([[0, 0, 1, 1, 1, 2, 3]] * 200), np.array([range(7)] * 200), holdout=True)
    rows, steps = enumerate_runs(found.first.sizes)
    targets = found.first.items[found.first.draw_targets(rows, steps, RANDOM)]
    drawn = [set(targets[steps == step]) for step in range(5)]
    assert drawn == [{0, 1, 2, 3, 4}, {2, 3, 4}, {2, 3, 4}, {3}, {4}]


def test_content_from_events_is_fitted_without_the_span_whose_items_are_still_learned():
    events, found = split(TIMES[:800], ITEMS[:800])
    encoder = fit(catalog(int(ITEMS.max()) + 1), events, epochs=1).layers.item_encoder
    before, ever = ({f"item-{item}" for item in events.items[learned(one)]} for one in (found.first, found.learned))
    assert set(strings_of(encoder.content.keys).to_pylist()) == before < ever
    assert set(strings_of(encoder.ids).to_pylist()) == ever
