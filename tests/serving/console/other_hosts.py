"""The console on shards and on replicas. The tests that start such hosts call these, as starting one is slow."""

import json
from pathlib import Path

from tests.serving.console.stage import console_of, expect


def check_on_shards(host, whole, ids):
    """`whole` is the unsharded model, and `ids` are those of its campaign `c4`, which lies on every shard.

    The host serves version 1, and the same model waits in its store as version 9.
    """
    ids, request = sorted(ids), {"filter": "campaign_id = 'c4'", "k": 3}
    assert host.predict(request).status == 200  # for the traffic's panel
    with console_of(host) as operator:
        page = operator.open()
        operator.run(json.dumps(request))
        (best,) = whole.retrieve([request | {"mode": "ann"}])
        assert len(best.ids) == 3
        expect(operator.mode("ann").locator(".literal")).to_have_text(best.ids)
        operator.search("Campaign", "c4")
        operator.expect_found(ids[:5])
        operator.press("Next")
        operator.expect_found(ids[5:10])
        expect(page.locator("#page")).to_have_text(f"6 to 10 of {len(ids)}")

        serving = sum(whole.item(id)["status"] == "serving" for id in ids)
        operator.press("Pause campaign c4")
        expect(operator.dialog).to_contain_text(f"It has {len(ids)} items, of which {serving} are serving now.")
        operator.answer("Pause")
        operator.told(f"which has {len(ids)} items")
        expect(operator.mode("ann")).to_contain_text("Nothing is eligible")
        operator.press(f"Why not served? {ids[5]}")
        expect(page.locator("#explanation")).to_contain_text(f"paused {ids[5]}")
        operator.press("Resume campaign c4", "Explain an item")
        expect(operator.mode("ann").locator(".literal")).to_have_text(best.ids)
        expect(operator.row("Calls by status", "200")).to_be_visible()
        expect(operator.panel("Replicas")).to_contain_text("1 current")

        operator.by_id("Pause", "Item", "on no shard")
        operator.told("Nothing was stopped", "warn")
        operator.button("Resume item on no shard", "Pauses").dblclick()
        operator.told("Resumed item “on no shard”.")
        page.get_by_text("Start an experiment").click()
        page.get_by_label("Experiment's name").fill("shards")
        operator.confirm("Start", "Start")
        expect(operator.row("Arms", "treatment")).to_contain_text("50.0%")
        operator.confirm("Stop experiment shards", "Stop")
        operator.told("Stopped “shards”.")

        operator.confirm("Load version 9", "Load")
        operator.confirm("Promote version 9", "Promote")
        expect(page.locator("#preview-status")).to_contain_text("Version 9:")
        page.get_by_label("Request, in JSON").fill("{}")
        expect(operator.panel("Try a request")).to_contain_text(f"The results are for {json.dumps(request)}")
        operator.confirm("Roll back to version 1", "Roll back")
        expect(operator.row("Versions", "1")).to_contain_text("default")
        operator.confirm("Unload version 9", "Unload")
        expect(operator.row("Versions", "9")).to_contain_text("in store")

        operator.proxy.down, operator.refusals = True, {404, 502}
        operator.run(json.dumps(request))
        expect(page.get_by_role("main")).to_contain_text("does not answer")
        operator.proxy.down = False
        expect(page.get_by_role("main")).not_to_contain_text("does not answer")
        expect(operator.mode("ann").locator(".literal")).to_have_text(best.ids)
        while (notices := operator.button("Dismiss")).count():  # which float over the page
            notices.first.click()
        page.set_viewport_size({"width": 390, "height": 720})
        overlaps = page.evaluate((Path(__file__).parent / "panels/overlaps.js").read_text())
        assert not overlaps, overlaps


def check_on_replicas(first, slow, id):
    """The replica `slow` stays in touch, but cannot apply a pause of the item `id` while its worker is stopped."""
    worker = slow.host.worker()
    with console_of(first.host) as operator:
        page, operator.refusals = operator.open(), {503}  # on a busy machine, a replica may be unready for a moment
        expect(page.locator("#replicas-summary")).to_contain_text("3 current")
        expect(operator.row("Replicas", first.id)).to_contain_text(f"this onecurrent{first.default()}")
        worker.suspend()
        try:
            operator.by_id("Pause", "Item", id)
            operator.told(f"1 replica is behind, and may not have this yet: {slow.id}.", "warn")
            expect(page.get_by_role("link", name="1 replica is behind")).to_be_visible()
            rows = page.get_by_role("table", name="Replicas").locator("tbody tr")
            expect(rows.first).to_contain_text(f"{slow.id}behind")
        finally:
            worker.resume()
        operator.by_id("Resume", "Item", id)
        operator.told("Resumed", "done")
        expect(page.locator("#replicas-summary")).to_contain_text("3 current")
        expect(page.get_by_role("link", name="behind")).to_have_count(0)
