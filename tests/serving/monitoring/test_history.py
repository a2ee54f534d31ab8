"""The last hour of traffic, on a clock that the tests turn."""

from collections import Counter

from prometheus_client.samples import Sample

from silvergrace.serving.monitoring.history import Reading, Readings, add_up, between

NOON = 1772366400


def reading(second, skew=0):
    """One good call a second, and an incident of 503s from second 600 to 660."""
    totals = {("status", "200"): second, ("status", "503"): min(max(second - 600, 0), 60)}
    return Reading(NOON + second + skew, second, Counter(totals))


def history_at(second, skew=lambda second: 0):
    readings = Readings(reading(0))
    for at in range(10, second, 10):
        readings.add(reading(at, skew(at)))
    return readings.until(reading(second, skew(second)))


def test_an_incident_stays_for_an_hour_in_its_own_minute():
    history = history_at(4205)
    assert history.minute.responses == {"200": 65}
    assert (history.hour.seconds, history.hour.responses) == (3605, {"200": 3605, "503": 60})
    assert [(one.start - NOON, one.seconds) for one in history.minutes if "503" in one.responses] == [(600, 60)]
    assert sum(one.responses["200"] for one in history.minutes) == 3605
    later = history_at(4265)
    assert (later.hour.responses, len(later.minutes)) == ({"200": 3605}, 61)


def test_a_young_host_has_what_came_since_its_start():
    history = history_at(25)
    assert [history.minute] == [history.hour] == history.minutes
    assert (history.hour.seconds, history.hour.responses) == (25, {"200": 25})


def test_a_clock_that_is_set_loses_no_call():
    for jump in (-86_400, 86_400):
        history = history_at(1000, lambda second, jump=jump: jump * (second > 630))
        assert (history.hour.seconds, history.hour.responses) == (1000, {"200": 1000, "503": 60})
        assert sum(one.responses.get("503", 0) for one in history.minutes) == 60
        assert min(one.seconds for one in history.minutes) > 0


def test_slow_calls_count_and_probes_do_not():
    def samples(route, status, within):
        yield Sample("silvergrace_http_responses_total", {"route": route, "status": status}, within[-1])
        for bound, calls in zip(("1.0", "10.0", "+Inf"), within):
            yield Sample("silvergrace_http_seconds_bucket", {"route": route, "le": bound}, calls)

    found = [*samples("/predictions/{name}", "200", [5, 6, 9]), *samples("/ping", "503", [70, 70, 80])]
    found += [*samples("/v2/models/{name}/infer", "400", [0, 1, 2])]
    found += [Sample("silvergrace_shed_total", {"reason": "deadline"}, 3)]
    for version, source in (("1", "ann"), ("2", "both")):
        labels = {"model": "ads", "version": version, "mode": "hybrid", "source": source}
        found += [Sample("silvergrace_results_total", labels, 4), Sample("silvergrace_queue_depth", labels, 1)]
    period = between(Reading(0, 0, Counter()), Reading(1, 1, add_up(found)))
    assert (period.responses, period.shed) == ({"200": 9, "400": 2}, {"deadline": 3})
    assert (period.latency_buckets, period.slower) == ([(1, 5), (10, 7)], 4)
    assert period.models == {"ads": {"wanted": 0, "results": 8, "hybrid_results": 8, "hybrid_fallback": 4}}
