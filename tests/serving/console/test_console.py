"""The console in Chromium. Every test also fails on an error in the browser's log, or a call to another origin."""

import json
import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest

from silvergrace.request.parsing import MODES
from silvergrace.serving.experiments.assignment import assign, user_key
from tests.serving.console.stage import EVEN, FORMULA, IMAGE, ODD, ODD_ID, SCRIPT, TITLES, manage
from tests.serving.hosts import REQUEST, wait_until

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)

ODD_BRAND = json.dumps({"filter": "brand = 'odd'"})

pytestmark = pytest.mark.slow


def expect_ids(operator, ids, modes=MODES):
    for mode in modes:
        shown = operator.mode(mode).locator(".literal")
        expect(shown).to_have_count(len(ids))
        for one in ids:
            expect(shown.filter(has_text=one)).to_have_count(1)


def test_the_token_is_asked_for_and_kept_by_the_tab_alone(operator):
    page = operator.page
    page.goto(operator.url)
    operator.unlock("wrong")
    expect(page.get_by_role("alert")).to_contain_text("refused that token")
    expect(page.get_by_role("link")).to_have_count(0)
    operator.unlock()
    expect(operator.mode("ann")).to_be_visible()
    page.reload()
    expect(operator.mode("ann")).to_be_visible()
    assert (page.context.cookies(), page.evaluate("localStorage.length")) == ([], 0)
    assert page.url == operator.url
    operator.press("Forget token")
    expect(page.get_by_label("Token")).to_be_focused()
    assert page.evaluate("sessionStorage.length") == 0


def test_only_the_pages_files_are_open(host):
    policy = host.manage("GET", "/").headers["Content-Security-Policy"]
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    assert [host.manage("GET", f"/console/{name}").status for name in ("main.js", "..%2F__init__.py")] == [200, 404]
    paths = manage(host, "GET", "/api-description")["paths"]
    assert {host.manage(method.upper(), path).status for path in paths for method in paths[path]} == {401}


@contextmanager
def other_site(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"localhost:{server.server_port}"
        finally:
            server.shutdown()


def test_another_site_may_link_to_the_console_but_not_to_its_data(operator, tmp_path):
    page, operator.refusals = operator.page, {401, 403, 404}
    (tmp_path / "index.html").write_text(f'<a href="{operator.url}">page</a> <a href="{operator.url}models">data</a>')
    with other_site(tmp_path) as site:
        page.goto(f"http://{site}/")
        page.get_by_text("data").click()
        expect(page.locator("body")).to_contain_text("does not take requests from other sites")
        page.goto(f"http://{site}/")
        page.get_by_text("page").click()
        operator.unlock()
        expect(operator.mode("ann")).to_be_visible()
    operator.origins.remove(site)


def test_each_model_opens_with_a_request_that_works(operator):
    page, operator.refusals = operator.open("?model=gone"), {400, 401}
    expect(page.get_by_role("alert")).to_contain_text("There is no model “gone”")
    page.get_by_role("link", name="ads").click()
    expect(operator.mode("generative").get_by_role("listitem")).to_have_count(5)
    page.get_by_role("link", name="vectors+").click()
    expect(operator.mode("ann").locator(".title")).to_have_text(["near", "far"])
    expect(operator.mode("generative")).to_have_count(0)
    expect(operator.panel("Experiments")).to_contain_text("no experiments")


def test_the_modes_stand_side_by_side_as_the_host_answers(operator, host):
    operator.open()
    operator.refusals.add(400)
    request = REQUEST | {"rank": False}  # so that the modes differ, and hybrid refuses
    operator.run(json.dumps(request | {"mode": "ann"}))
    expect(operator.mode("hybrid")).to_contain_text("only the ranker can merge")
    answers = {mode: host.predict(request | {"mode": mode}).json for mode in ("ann", "generative")}
    shared = set(answers["ann"]["ids"]) & set(answers["generative"]["ids"])
    assert len(shared) < 5
    for mode, answer in answers.items():
        column = operator.mode(mode)
        expect(column.locator(".literal")).to_have_text(answer["ids"])
        expect(column.locator(".source")).to_have_text(answer["sources"])
        expect(column).to_contain_text(f"Shares {len(shared)} with")
        expect(column.get_by_text("only here")).to_have_count(5 - len(shared))
        scores = [float(text.replace("\N{MINUS SIGN}", "-")) for text in column.locator(".score").all_inner_texts()]
        assert scores == pytest.approx(answer["scores"], abs=0.01)

    for text, message in [
        ('{"k": 5', "not valid JSON"),
        ("[]", "A request is an object"),
        ('{"filtr": ""}', "unknown field"),
        ('{"k": 1, "k": 2}', "given twice"),
    ]:
        operator.run(text)
        expect(operator.panel("Try a request").get_by_role("alert")).to_contain_text(message)
        expect(operator.mode("ann")).to_have_count(0)
    operator.run('{"user": {"mode": "a,\\"}"}, "mode": null, "filter": "price < 0"}')
    expect(operator.mode("hybrid")).to_contain_text("Nothing is eligible")


def test_titles_stay_text_and_integers_keep_their_digits(operator):
    page = operator.open()
    operator.run(ODD_BRAND)
    expect_ids(operator, TITLES)
    assert set(operator.mode("hybrid").locator(".title").all_inner_texts()) == {SCRIPT, IMAGE, FORMULA}
    operator.run(f'{ODD_BRAND[:-1]}, "exclude": [{ODD}]}}')
    expect_ids(operator, [ODD_ID, EVEN])
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.set_viewport_size({"width": 1280, "height": 720})


def test_an_item_is_explained_paused_and_resumed(operator, host):
    page = operator.open()
    explanation = page.locator("#explanation")
    operator.run(ODD_BRAND)
    expect_ids(operator, TITLES)
    with page.expect_request("**/explain/ads") as sent:
        operator.mode("generative").get_by_role("button", name=SCRIPT).press("Enter")
    assert sent.value.post_data_json["request"]["mode"] == "generative"
    expect(explanation).to_contain_text(f"returned {ODD_ID} in generative")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(explanation).to_contain_text(f"paused {ODD_ID}")
    expect_ids(operator, [EVEN, ODD])
    assert sorted(host.predict(ODD_BRAND).json["ids"]) == [EVEN, ODD]
    operator.press(f"Resume item {ODD_ID}")
    expect_ids(operator, TITLES)

    page.get_by_label("Item id").fill("sku-1")
    page.get_by_role("combobox", name="Mode").select_option("ann")
    operator.press("Explain")
    expect(explanation).to_contain_text("targeting unknown sku-1 in ann")
    expect(explanation).to_contain_text("country")


def test_campaigns_and_advertisers_are_paused_by_id(operator):
    page = operator.open()
    operator.run(ODD_BRAND)
    for kind, one, left in [("Campaign", "c5", [ODD_ID, ODD]), ("Advertiser", "a0", [EVEN])]:
        page.get_by_label("Kind").select_option(label=kind)
        page.get_by_label("Id", exact=True).fill(one)
        operator.press("Pause")
        expect(operator.row("Paused", one)).to_contain_text(kind.lower())
        expect_ids(operator, left)
        operator.press("Resume")
        expect(operator.panel("Pauses")).to_contain_text("Nothing is paused")
        expect_ids(operator, TITLES)
    page.route("**/catalog/ads/pause", lambda route: route.fulfill(json={"status": "paused", "behind": ["b:80/1f"]}))
    operator.press("Pause")
    expect(operator.panel("Pauses").locator(".notice.warn")).to_contain_text("have not applied it yet: b:80/1f")


def test_a_version_is_loaded_tried_promoted_and_rolled_back(operator, host):
    def default():
        return manage(host, "GET", "/models/ads")[0]["modelVersion"]

    def expect_results(version):
        expect_ids(operator, TITLES if version == "9" else ["near", "far"], ["ann"])
        expect(operator.mode("generative")).to_have_count(int(version == "9"))

    manage(host, "POST", "/catalog/ads/upsert", {"items": [{"item_id": IMAGE, "title": "no embedding"}]})
    page = operator.open()
    operator.run(json.dumps({"filter": "brand = 'odd'", "vector": [1] * 8}))
    expect(operator.row("Versions", "10")).to_contain_text("in store")
    operator.confirm("Load version 10", "Load")
    expect(operator.row("Versions", "10")).to_contain_text("loaded")
    expect(operator.row("Withheld by version 10", IMAGE)).to_contain_text("needs 8 numbers")
    assert default() == "9"
    page.get_by_role("combobox", name="Version").select_option("10")
    expect_results("10")
    page.get_by_role("combobox", name="Version").select_option("")
    operator.confirm("Promote version 10", "Cancel")
    expect_results("9")
    assert default() == "9"
    for action, verb, version in [("Promote", "Promote", "10"), ("Roll back to", "Roll back", "9")]:
        operator.confirm(f"{action} version {version}", verb)
        expect(operator.row("Versions", version)).to_contain_text("default")
        expect_results(version)
        assert default() == version


def test_traffic_is_what_came_since_the_page_opened(operator, host):
    assert host.predict().status == 200
    operator.open()
    traffic = operator.panel("Traffic")
    expect(traffic).to_contain_text("No calls")
    answers = [host.predict({"filter": "brand = 'odd'", "k": 4}).json for _ in range(4)]
    assert host.predict({"k": 0}).status == 400
    fallback = sum(answer["sources"].count("ann") for answer in answers) / 12
    figures = [re.compile(r"^(?!0\.0)\d+\.\d$"), re.compile(r"\d ms"), "20.0%", "0", "75.0%", f"{fallback:.1%}"]
    expect(traffic.locator(".figure")).to_have_text(figures)


def test_rates_and_quantiles_come_from_the_totals(operator):
    def totals(time, calls, shed, buckets):
        counts = {"responses": {"200": calls, "503": shed}, "shed": shed, "versions": []}
        return counts | {"time": time, "latency_buckets": list(zip([0.01, 0.02, 0.04], buckets))}

    figures = operator.open().evaluate(
        """async (totals) => {
          const { between, follows, reading } = await import("./console/rates.js");
          const [first, second, restarted] = totals.map((one) => reading(one, "ads"));
          return { ...between(first, second), follows: [follows(first, second), follows(second, restarted)] };
        }""",
        [totals(1, 10, 0, [10, 10, 10]), totals(5, 100, 10, [40, 90, 110]), totals(6, 1, 0, [1, 1, 1])],
    )
    assert [figures[name] for name in ("rate", "p50", "p99", "errors", "shed")] == pytest.approx([25, 14, 39, 0.1, 10])
    assert figures["follows"] == [True, False]


def start_experiment(host, name, users):
    """`users` are the arms' numbers of users. Most of the second arm's click, and few of the first's."""
    path = f"/experiments/ads/{quote(name, safe='')}"
    manage(host, "PUT", path, {"arms": [{"name": FORMULA, "weight": 1}, {"name": IMAGE, "weight": 1, "mode": "ann"}]})
    clicks = []
    for arm, count in enumerate(users):
        chosen = [one for one in map(str, range(300)) if assign(user_key(f"ads/{name}", one), [1, 1]) == arm][:count]
        host.infer([{"user_id": one, "k": 1} for one in chosen])
        clicks += [{"user_id": one, "metric": SCRIPT} for one in chosen[: count * (1, 3)[arm] // 4]]
    manage(host, "POST", f"{path}/outcomes", {"outcomes": clicks})
    wait_until(lambda: tuple(arm["users"] for arm in manage(host, "GET", path)["analysis"]["arms"]) == users)
    return path


def test_experiments_are_judged_drawn_and_stopped(operator, host):
    manage(host, "POST", start_experiment(host, "skewed", (80, 8)) + "/stop")
    name = "a+b"
    path = start_experiment(host, name, (40, 40))
    page, panel = operator.open(), operator.panel("Experiments")
    expect(panel).to_contain_text(f"Winner: {IMAGE}")
    expect(panel).to_contain_text("Sample ratio fits (p = 1.000)")
    expect(operator.row("Arms", IMAGE)).to_contain_text(re.compile(r"anndefault50.0%404040"))
    (metric,) = manage(host, "GET", path)["analysis"]["metrics"]
    low, high = metric["arms"][1]["difference_interval"]
    row = operator.row(SCRIPT, IMAGE)
    expect(row).to_contain_text(f"+0.500+{low:.3f} to +{high:.3f}")
    zero, begin, end = (
        float(row.locator(mark).get_attribute(edge).rstrip("%"))
        for mark, edge in [(".zero", "x1"), (".good .interval", "x1"), (".good .interval", "x2")]
    )
    assert (begin - zero) / (end - zero) == pytest.approx(low / high)

    operator.confirm(f"Stop experiment {name}", "Stop")
    expect(panel.get_by_text("stopped", exact=True)).to_be_visible()
    assert manage(host, "GET", path)["status"] == "stopped"
    page.get_by_role("combobox", name="Experiment").select_option("skewed")
    expect(panel).to_contain_text("Sample ratio mismatch")
    expect(panel).to_contain_text("Inconclusive")


def test_a_lost_connection_is_shown_until_it_is_back(operator):
    page, alert = operator.open(), operator.panel("Traffic").get_by_role("alert")
    expect(operator.mode("ann")).to_be_visible()
    page.context.set_offline(True)
    expect(alert).to_contain_text("does not answer")
    page.context.set_offline(False)
    expect(alert).to_be_empty()
    operator.errors = [error for error in operator.errors if "ERR_INTERNET_DISCONNECTED" not in error]
