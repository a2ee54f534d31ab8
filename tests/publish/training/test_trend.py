import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from silvergrace.config import TrendConfig
from silvergrace.errors import InputError
from silvergrace.publish.training import trend
from tests.histories import event_log

ITEMS, EVENTS, BEGINS = 200, 20_000, 1_700_000_000
TIMES = BEGINS + 10.0 * np.arange(EVENTS)
RANDOM = np.random.default_rng(0)
# Item i appears at i / ITEMS of the log, and fades.
NEWS = (np.arange(EVENTS) * ITEMS // EVENTS - RANDOM.geometric(0.2, EVENTS) + 1).clip(min=0)
STEADY = RANDOM.zipf(1.3, EVENTS) % ITEMS


def fit(items, times=TIMES, half_lives=None, holdout=False, timed=True):
    events = replace(event_log(items.reshape(-1, 4), times.reshape(-1, 4).tolist()), timed=timed)
    return trend.fit_trend(events, np.ones(len(items), bool), ITEMS + 1, TrendConfig(half_lives), holdout)


def test_news_gets_a_short_half_life_and_its_latest_items_lead():
    found = fit(NEWS)
    assert found.report["half_lives_s"][0] < 3 * 3600
    assert set(found.table[-1].topk(3).indices.tolist()) <= set(range(ITEMS - 6, ITEMS))


@pytest.mark.parametrize(
    "arguments",
    [
        {"items": STEADY},
        {"items": NEWS, "half_lives": ()},
        {"items": NEWS, "holdout": True},
        {"items": NEWS, "timed": False},
        {"items": NEWS, "times": np.full(EVENTS, float(BEGINS)), "half_lives": ("1h",)},
        {"items": NEWS[:100], "times": TIMES[:100]},
    ],
)
def test_no_trend(arguments):
    assert fit(**arguments) is None


def test_an_event_is_trained_on_with_the_counts_before_it():
    found = fit(NEWS, half_lives=("20m", "4h"))
    for event in (1000, 7777, EVENTS - 1):
        first = np.flatnonzero(found.periods == found.periods[event])[0]
        counts = [np.bincount(NEWS[:first], 2 ** ((TIMES[:first] - TIMES[first]) / life)) for life in (1200, 14_400)]
        expected = found.report["weights"] @ np.log(np.array(counts) + trend.FLOOR)
        logits = found.table[found.periods[event], : len(expected)].float().numpy()
        np.testing.assert_allclose(logits - logits.mean(), expected - expected.mean(), atol=0.02)


def test_many_times_that_have_not_come_yet_do_not_move_the_logs_end():
    times = TIMES - TIMES[-1] + time.time()
    end = times[-1]
    times[3::200] += 100 * 86_400
    assert fit(NEWS, times, ("20m", "4h")).layer.end == pytest.approx(end, abs=600)


@pytest.mark.parametrize("stray", [0, BEGINS + 200 * 86_400, 4_070_908_800])
def test_a_stray_time_spoils_nothing_for_other_items(stray):
    times, event = TIMES.copy(), 4000 if stray == 0 else 4003
    times[event] = stray
    found, expected = (fit(NEWS, one, ("20m", "4h")).table[-1].float() for one in (times, TIMES))
    others = np.arange(ITEMS) != NEWS[event]
    torch.testing.assert_close(found[:ITEMS][others], expected[:ITEMS][others], atol=0.3, rtol=0)


def test_new_items_get_what_new_items_got_and_share_it():
    found = fit(NEWS)
    layer = trend.trend_layer(found, np.arange(ITEMS), 0, 1.0)
    few, many, countless = (trend.with_new_items(layer, count, 1.0).scores for count in (1, 100, 10**12))
    assert (few[1:] > few[0]).sum() < 10  # where most items are long forgotten
    assert few[0] - many[0] == pytest.approx(np.log(100 / layer.debuts), abs=1e-3)
    assert countless[0] == countless[1:].median()


def test_half_lives():
    assert TrendConfig(("4h", " 20 m", "1.5d", "1200s")).seconds() == [1200, 14_400, 129_600]
    for text in ("20", "0m", "-1h", "1M", "1 month", ""):
        with pytest.raises(InputError, match="is no duration"):
            TrendConfig((text,))
