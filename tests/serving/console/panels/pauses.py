"""Pausing and resuming."""

from tests.serving.console.stage import EVEN, IMAGE, ODD, ODD_BRAND, ODD_ID, TITLES, expect, manage


def paused(host, kind="item"):
    return sorted(manage(host, "GET", "/catalog/ads")["paused"][f"{kind}_ids"])


def test_campaigns_and_advertisers_are_counted_before_they_are_paused(operator, host):
    manage(host, "POST", "/catalog/ads/pause", {"item_ids": ["sku-11"]})
    operator.open()
    operator.run(ODD_BRAND)
    operator.by_id("Pause", "Campaign", "c5")
    expect(operator.dialog).to_contain_text("It has 7 items, of which 6 are serving now.")
    operator.answer("Cancel")
    assert paused(host, "campaign") == []
    for kind, one, left in [("Campaign", "c5", [ODD_ID, ODD]), ("Advertiser", "a0", [EVEN])]:
        operator.by_id("Pause", kind, one)
        expect(operator.dialog).to_contain_text("serving now")
        counted = operator.dialog.get_by_role("status").inner_text().split()[2]
        operator.answer("Pause")
        operator.told(f"Paused {kind.lower()} “{one}”, which has {counted} items.")
        expect(operator.row("Paused", one)).to_contain_text(kind.lower())
        operator.expect_results(left)
        operator.press("Resume")
        expect(operator.row("Paused", one)).to_have_count(0)
        operator.expect_results(TITLES)


def test_a_change_that_matches_nothing_is_a_warning(operator, host):
    operator.open()
    operator.by_id("Pause", "Item", f"{IMAGE}?")
    operator.told(f"Nothing was stopped, as no item matches item “{IMAGE}?”", "warn")
    operator.by_id("Pause", "Campaign", "C5")
    expect(operator.dialog.locator(".warn")).to_contain_text("No item has this campaign")
    operator.answer("Pause")
    operator.told("Nothing was stopped, as no item matches campaign “C5”", "warn")
    operator.by_id("Pause", "Campaign", "  ")  # whose search would count the whole catalog
    expect(operator.page.locator("#pause-id:invalid")).to_be_focused()
    operator.by_id("Pause", "Item", backwards := "a\N{RIGHT-TO-LEFT OVERRIDE}b")
    expect(operator.changes.locator("bdi")).to_have_text(backwards)  # so that it turns no other word around
    operator.by_id("Resume", "Advertiser", "a1")
    operator.told("Nothing was resumed", "warn")
    manage(host, "POST", "/catalog/ads/pause", {"item_ids": ["sku-1"], "campaign_ids": ["c1"]})
    operator.by_id("Resume", "Item", "sku-1")
    operator.told("Resumed item “sku-1”. 1 item stays stopped by another pause.", "warn")
    operator.press("Dismiss")
    expect(operator.changes).to_be_empty()


def test_a_double_click_acts_once(operator, host):
    def click(place, count):
        page.mouse.move(place["x"] + 9, place["y"] + 9)
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)

    manage(host, "POST", "/catalog/ads/pause", {"item_ids": ["sku-1", "sku-3", "sku-4"]})
    page, sent = operator.open(), []
    page.route("**/catalog/ads/*e", lambda route: (sent.append(route.request.post_data_json), route.continue_()))
    first, second = (operator.button(f"Resume item {id}", "Pauses") for id in ("sku-1", "sku-3"))
    expect(operator.mode("ann")).to_be_visible()
    first.evaluate("(button) => button.scrollIntoView({block: 'center'})")
    click(place := first.bounding_box(), 1)
    expect(first).to_have_count(0)
    assert abs(second.bounding_box()["y"] - place["y"]) < 9  # so the next row is under the pointer
    click(place, 2)

    page.get_by_label("Kind").select_option(label="Campaign")
    page.get_by_label("Id", exact=True).fill("c1")
    operator.press("Pause")
    expect(operator.dialog).to_contain_text("serving now")
    click(operator.dialog.get_by_role("button", name="Pause").bounding_box(), 2)  # as if the dialog had opened under it
    operator.answer("Cancel")

    # A phone's browser may not count taps.
    tap = "new PointerEvent('click', { pointerType: 'touch', detail: 1, bubbles: true })"
    page.locator("#paused button").evaluate_all(f"(buttons) => buttons.forEach((one) => one.dispatchEvent({tap}))")
    expect(second).to_have_count(0)
    assert (sent, paused(host)) == ([{"item_ids": ["sku-1"]}, {"item_ids": ["sku-3"]}], ["sku-4"])
