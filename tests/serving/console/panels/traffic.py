"""The traffic of the last hour."""

import re
from collections import Counter

import msgspec

from silvergrace.serving.monitoring.history import Reading, Readings
from tests.serving.console.stage import expect, manage
from tests.worlds import NOON


def test_a_page_shows_what_came_before_it_was_opened(operator, host):
    operator.page.goto("about:blank")
    assert host.slow_call.result() == 200
    assert [host.predict(model="gone").status for _ in range(3)] == [404] * 3
    assert len(host.predict({"filter": "brand = 'odd'", "k": 4}).json["ids"]) == 3
    totals = manage(host, "GET", "/traffic")
    responses, version = totals["responses"], totals["versions"][0]
    operator.open().get_by_label("Period of the figures").select_option("hour")
    expect(operator.row("Calls by status", "404").get_by_role("cell").nth(2)).to_have_text("3")
    expect(operator.row("Calls by status", "200").get_by_role("cell").nth(2)).to_have_text(str(responses["200"]))
    shares = 1 - responses["200"] / sum(responses.values()), version["results"] / version["wanted"]
    traffic = operator.panel("Traffic")
    expect(traffic.locator(".figure")).to_contain_text([re.compile(r"\d ms"), *(f"{one:.1%}" for one in shares)])
    expect(traffic).to_contain_text(f"p99 over 10 s; {totals['slower']} over 10 s")


def test_an_incident_is_shown_in_its_minute(operator):
    """Ten calls a second, but from 12:20 to 12:22 half are shed and the others take over ten seconds."""

    def reading(second):
        bad = 5 * min(max(second - 1200, 0), 120)
        quick = 10 * second - 2 * bad
        totals = {("status", "200"): quick + bad, ("status", "503"): bad, ("shed", "queue_full"): bad}
        within = {"0.01": quick * 3 // 10, "0.02": quick * 8 // 10, "0.04": quick, "10": quick, "+Inf": quick + bad}
        results = {"wanted": 40, "results": 30, "hybrid_results": 20, "hybrid_fallback": 5}
        totals |= {("version", "ads", "9", field): count * second for field, count in results.items()}
        return Reading(NOON + second, second, Counter(totals | {("latency", le): n for le, n in within.items()}))

    readings = Readings(reading(0))
    for second in range(10, 3660, 10):
        readings.add(reading(second))
    history = msgspec.to_builtins(readings.until(reading(3655)))
    operator.page.route("**/traffic/history", lambda route: route.fulfill(json=history))
    page, traffic = operator.open(), operator.panel("Traffic")
    expect(traffic.locator(".figure")).to_have_text(["10.0", "14.0 ms", "0.0%", "0", "75.0%", "25.0%"])
    expect(traffic).to_contain_text("p99 39.0 ms")
    row = operator.row("Calls by status", "503")
    expect(row.get_by_role("cell")).to_contain_text(["12:20 UTC: 30012:21 UTC: 300", "0", "600", "12:21 UTC"])
    page.get_by_text("Each minute in figures").click()
    cells = operator.row("Calls by minute", "12:20").get_by_role("cell")
    expect(cells).to_have_text(["300", "300", "300", "over 10 s", "over 10 s"])
    page.get_by_label("Period of the figures").select_option("hour")
    expect(traffic).to_contain_text(re.compile("p99 over 10 s; 600 over 10 s.*600 with status 5xx.*600 queue full"))
