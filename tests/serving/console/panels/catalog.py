"""The catalog's browser."""

import re

from tests.serving.console.stage import EVEN, HARD, IMAGE, ODD, ODD_ID, SCRIPT, expect, items, manage


def ids_where(holds):
    return sorted((row["item_id"] for row in items().to_pylist() if holds(row)), key=str.encode)


def test_the_catalog_is_searched_and_paged(operator):
    page, operator.refusals = operator.open(), {400}
    everything, panel = ids_where(lambda row: True), operator.panel("Catalog")
    operator.expect_found(everything[:5])
    operator.search("Campaign", " c1 ")
    campaign = ids_where(lambda row: row["campaign_id"] == "c1")
    operator.expect_found(campaign[:5])
    page.get_by_label("Search for").fill("not searched yet")
    operator.button("Next").press("Enter")
    operator.expect_found(campaign[5:])
    expect(page.locator("#page")).to_have_text("6 to 7 of 7")
    expect(operator.button("Next")).to_be_disabled()
    expect(operator.button("Next")).to_be_focused()
    operator.press("Previous")
    operator.expect_found(campaign[:5])

    page.get_by_label("Items on a page").select_option("25")
    operator.expect_found(campaign)
    operator.button("Find advertiser a1").first.click()
    operator.expect_found(ids_where(lambda row: row["advertiser_id"] == "a1"))
    operator.search("Filter", "price < 4 AND brand != 'b1'")
    operator.expect_found(ids_where(lambda row: row["price"] < 4 and row["brand"] != "b1"))
    for by, text, message in [
        ("Filter", f"brand = {IMAGE}", "filter"),
        ("Item id", "sku", "Nothing matches"),
        ("Filter", "é" * 2000, "too long"),
    ]:
        operator.search(by, text)
        expect(panel.locator(".notice, .empty")).to_contain_text(message)
        operator.expect_found([])


def test_an_ad_shows_its_status_rule_flight_and_edits(operator, host):
    rule = f'country = "{IMAGE}"'
    edit = {"targeting": rule, "start": "2020-01-01T00:00:30Z", "end": "2020-01-31", "brand": SCRIPT}
    manage(host, "POST", "/catalog/ads/upsert", {"items": [{"item_id": "sku-2", **edit}]})
    manage(host, "POST", "/catalog/ads/delete", {"item_ids": ["sku-8"]})
    page = operator.open()
    page.locator("#search-status").select_option(label="Out of flight")
    operator.expect_found(["sku-2"])
    row = operator.row("Items", "sku-2")
    flight = "From 2020-01-01 00:00:30 UTCUntil 2020-02-01 00:00 UTC"
    cells = ["out of flight", "campaign c2advertiser a0", rule, flight, "edited brand, end, start, targeting"]
    expect(row.get_by_role("cell")).to_contain_text(cells)
    row.get_by_text("2 attributes").click()
    operator.press("Why not served? sku-2")
    expect(page.locator("#explanation")).to_contain_text("out of flight sku-2")
    expect(page.locator("#explanation")).to_be_focused()

    manage(host, "POST", "/catalog/ads/pause", {"campaign_ids": ["c2"]})  # as another operator would
    operator.look_again()
    operator.expect_found([])
    page.locator("#search-status").select_option(label="Deleted")
    operator.expect_found(["sku-8"])
    expect(operator.button("Pause item sku-8")).to_have_count(0)
    page.locator("#search-status").select_option(label="Any")
    operator.search("Item id", "sku-2")
    expect(row).to_contain_text("pausedby its campaign")
    row.get_by_text("2 attributes").click()
    operator.press("Pause item sku-2", "Catalog")
    expect(operator.button("Resume item sku-2", "Catalog")).to_be_visible()
    expect(row.get_by_text(SCRIPT)).to_be_visible()  # it has stayed unfolded


def test_an_ad_is_paused_and_resumed_from_its_row_by_keyboard(operator, host):
    page = operator.open()
    operator.search("Filter", "brand = 'odd'")
    operator.expect_found([EVEN, ODD, ODD_ID])
    expect(operator.row("Items", ODD_ID)).to_contain_text(SCRIPT)
    operator.button(f"Pause item {ODD}").focus()
    page.keyboard.down("Enter")
    expect(operator.row("Items", ODD)).to_contain_text("paused")
    expect(operator.button(f"Why not served? {ODD}")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    expect(operator.button(f"Resume item {ODD}", "Catalog")).to_be_focused()
    sent = []
    page.route("**/resume", lambda route: (sent.append(route), route.continue_()))
    page.keyboard.down("Enter")  # the key is still held, and repeats
    page.keyboard.up("Enter")
    assert (manage(host, "GET", "/catalog/ads")["paused"]["item_ids"], page.evaluate("1"), sent) == ([ODD], 1, [])
    page.keyboard.press("Enter")
    expect(operator.row("Items", ODD)).to_contain_text("serving")


def test_ids_stay_text_in_filters_and_addresses(operator, host):
    page = operator.open()
    for text in HARD:
        for by, words in [("Item id", "with the id"), ("Advertiser", "of advertiser"), ("Campaign", "of campaign")]:
            operator.search(by, text)
            expect(page.locator("#found p")).to_have_text(f"1 item {words} {text}")
        operator.expect_found([text])
        operator.press(f"Pause campaign {text}")
        expect(operator.dialog).to_contain_text(re.compile(rf"“{re.escape(text)}”\?.*It has 1 item,", re.S))
        operator.answer("Pause")
        expect(operator.row("Items", text)).to_contain_text("pausedby its campaign")
    assert sorted(manage(host, "GET", "/catalog/ads")["paused"]["campaign_ids"]) == sorted(HARD)
    operator.press(f"Resume campaign {HARD[-1]}", "Catalog")
    expect(operator.row("Items", HARD[-1])).to_contain_text("serving")
