"""That the soak's checks can fail. `python -m benchmarks soak` runs the whole."""

import random

import numpy as np
import pytest

from benchmarks.report import WrongAnswerError
from benchmarks.soak import Sample, require_flat
from benchmarks.soak.ads import Ads, Query, judge

ADS = Ads.published()
PROBE = Query.probe(random.Random(0), 7)._replace(age=40, most_cents=9000)
RIGHT = np.flatnonzero(ADS.eligible(PROBE)).tolist()
IDS = list(map(str, RIGHT))


@pytest.mark.parametrize(
    "change", [{"paused": True}, {"exists": False}, {"least_age": 41}, {"barred": PROBE.country}, {"cents": 9001}]
)
def test_an_ad_may_come_only_until_the_change_that_stops_it_is_acknowledged(change):
    after = ADS.changed(RIGHT[:1], **change)
    judge(PROBE, IDS, [ADS, after])
    judge(PROBE, IDS[1:], [ADS, after])
    with pytest.raises(WrongAnswerError, match=rf"ineligible ads \[{RIGHT[0]}\]"):
        judge(PROBE, IDS, [after])


@pytest.mark.parametrize(("ids", "message"), [(IDS[1:], "ads came, and not"), ([*IDS[1:], IDS[1]], "twice")])
def test_a_lost_or_repeated_ad_is_seen(ids, message):
    with pytest.raises(WrongAnswerError, match=message):
        judge(PROBE, ids, [ADS])


def test_a_leak_is_seen_and_a_spike_is_not():
    assert require_flat([Sample(900 + 500 * (step == 30), 80) for step in range(36)])["memory_growth_mb"] == 0
    for mb, files in [(2, 0), (0, 2)]:
        with pytest.raises(WrongAnswerError, match="flat"):
            require_flat([Sample(900 + mb * step, 80 + files * step) for step in range(36)])
