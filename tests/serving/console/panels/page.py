"""The page as a whole: its token, other sites, a lost host, and a phone."""

from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

from tests.serving.console.panels.experiments import start_experiment
from tests.serving.console.proxy import web_server
from tests.serving.console.stage import HARD, ODD_BRAND, ODD_ID, TITLES, expect, manage


def test_the_token_is_asked_for_and_kept_by_the_tab_alone(operator):
    page = operator.open()
    operator.press("Forget token")
    expect(page.get_by_label("Token")).to_be_focused()
    assert page.evaluate("sessionStorage.length") == 0
    operator.unlock("wrong")
    expect(page.get_by_role("alert").filter(has_text="refused that token")).to_be_visible()
    expect(page.get_by_role("link")).to_have_count(0)
    operator.unlock()
    expect(operator.mode("ann")).to_be_visible()
    page.reload()
    expect(operator.mode("ann")).to_be_visible()
    assert (page.context.cookies(), page.evaluate("localStorage.length")) == ([], 0)
    assert page.url == operator.url


def test_only_the_pages_files_are_open(host):
    policy = host.manage("GET", "/").headers["Content-Security-Policy"]
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    assert [host.manage("GET", f"/console/{name}").status for name in ("main.js", "..%2F__init__.py")] == [200, 404]
    paths = manage(host, "GET", "/api-description")["paths"]
    assert {host.manage(method.upper(), path).status for path in paths for method in paths[path]} == {401}


def test_another_site_may_link_to_the_console_but_not_to_its_data(operator, tmp_path):
    page, operator.refusals, url = operator.page, {401, 403, 404}, operator.direct_url
    (tmp_path / "index.html").write_text(f'<a href="{url}">page</a> <a href="{url}models">data</a>')
    with web_server(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        site = f"localhost:{server.server_port}"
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
    expect(page.get_by_role("alert").filter(has_text="There is no model “gone”")).to_be_visible()
    page.get_by_role("link", name="ads").click()
    expect(operator.mode("generative").get_by_role("listitem")).to_have_count(5)
    page.get_by_role("link", name="vectors+").click()
    expect(operator.mode("ann").locator(".title")).to_have_text(["near", "far"])
    expect(operator.mode("generative")).to_have_count(0)
    expect(operator.panel("Experiments")).to_contain_text("no experiments")
    operator.expect_found(["far", "near"])
    operator.by_id("Pause", "Campaign", "c1")
    expect(operator.dialog).to_contain_text("could not be checked")
    operator.answer("Pause")
    operator.told("no column campaign_id", "bad")


def test_every_panel_recovers_when_the_host_comes_back(operator):
    page, operator.refusals = operator.open(), {502, "ERR_INTERNET_DISCONNECTED"}
    main = page.get_by_role("main")
    expect(operator.mode("ann")).to_be_visible()
    page.context.set_offline(True)
    operator.run(ODD_BRAND)
    expect(main).to_contain_text("The host does not answer")
    operator.proxy.down = True
    page.context.set_offline(False)
    page.get_by_role("textbox", name="Item id").fill(ODD_ID)
    operator.press("Explain")
    operator.search("Item id", ODD_ID)
    operator.by_id("Pause", "Item", "sku-1")
    operator.told("Pausing item “sku-1” got no answer, so it may or may not have happened", "bad")
    expect(main.get_by_text("does not answer")).to_have_count(1)
    expect(page.get_by_label("Request, in JSON")).to_have_attribute("aria-invalid", "false")

    operator.proxy.down = False
    operator.expect_results(TITLES)
    operator.expect_found([ODD_ID])
    expect(page.locator("#explanation")).to_contain_text(f"returned {ODD_ID}")
    expect(main.get_by_role("alert").filter(has=page.locator(".notice"))).to_have_count(0)
    expect(main).not_to_contain_text("does not answer")


def test_a_state_that_cannot_be_read_hides_no_other_panel(operator):
    operator.refusals = {503}
    operator.page.route("**/catalog/ads", lambda route: route.fulfill(status=503, json={"message": "No database."}))
    operator.open()
    expect(operator.panel("Pauses")).to_contain_text("No database.")
    expect(operator.panel("Traffic")).to_contain_text("Calls a second")
    expect(operator.row("Versions", "9")).to_contain_text("default")
    operator.page.unroute_all()
    expect(operator.panel("Pauses")).to_contain_text("Nothing is paused")
    expect(operator.panel("Pauses")).not_to_contain_text("No database.")


def test_no_control_overlaps_anything_at_any_width(operator, host):
    manage(host, "POST", "/catalog/ads/pause", {"item_ids": [HARD[0], "long" * 30], "campaign_ids": HARD})
    manage(host, "POST", start_experiment(host, "n" * 128, (30, 30), primary="spend") + "/stop")
    assert host.predict({"k": 0}).status == 400
    page = operator.open()
    operator.press(f"Why not served? {HARD[0]}")
    expect(operator.button(f"Resume campaign {HARD[0]}", "Explain an item")).to_be_visible()
    expect(operator.panel("Experiments")).to_contain_text("secondary")
    page.evaluate("document.querySelectorAll('details').forEach((one) => (one.open = true))")
    for name in ("Add an arm", "Add a ratio", "Add a cap"):
        operator.press(name)
    for width in (320, 390, 768, 1280):
        page.set_viewport_size({"width": width, "height": 720})
        assert page.evaluate(Path(__file__).with_name("overlaps.js").read_text()) == [], width
