"""The replicas, as a host would describe them. `other_hosts.py` has the test on real ones."""

from tests.serving.console.stage import IMAGE, SCRIPT, expect, manage


def test_replicas_that_need_attention_come_first(operator, host):
    def lagging(route):
        route.fulfill(json=manage(host, "POST", "/catalog/ads/pause", route.request.post_data) | {"behind": [IMAGE]})

    (this,) = manage(host, "GET", "/replicas")["replicas"]
    changes = [{"id": SCRIPT, "live": False, "versions": {}}, {"id": "z", "ready": False}, {"id": IMAGE, "lag": 3}]
    replicas = [this, *(this | {"this": False} | change for change in changes)]
    operator.page.route("**/replicas", lambda route: route.fulfill(json={"replicas": replicas}))
    operator.page.route("**/catalog/ads/pause", lagging)
    page = operator.open()
    rows = [f"{IMAGE}behind993", "zunready", f"{SCRIPT}out of touch", f"{this['id']}this onecurrent"]
    expect(page.get_by_role("table", name="Replicas").locator("tbody tr")).to_contain_text(rows)
    page.get_by_role("link", name="1 replica is behind").click()
    expect(page.get_by_role("heading", name="Replicas")).to_be_focused()
    operator.by_id("Pause", "Item", "sku-1")
    operator.told(f"Paused item “sku-1”. 1 replica is behind, and may not have this yet: {IMAGE}.", "warn")
