"""Loading, promoting and unloading versions."""

import json

from tests.serving.console.stage import IMAGE, TITLES, expect, manage


def test_a_version_is_loaded_tried_promoted_rolled_back_and_unloaded(operator, host):
    def default():
        return manage(host, "GET", "/models/ads")[0]["modelVersion"]

    def expect_results(version):
        expect(page.locator("#preview-status")).to_contain_text(f"Version {version}:")
        operator.expect_results(TITLES if version == "9" else ["near", "far"], ["ann"])
        expect(operator.mode("generative")).to_have_count(int(version == "9"))

    def expect_warning(action, text, **arm):
        path = f"/experiments/ads/{len(manage(host, 'GET', '/experiments/ads')['experiments'])}"
        arms = [{"name": "a", "weight": 1, "version": "9"}, {"name": IMAGE, "weight": 1, **arm}]
        manage(host, "PUT", path, {"arms": arms})
        operator.press(action)
        expect(operator.dialog).to_contain_text(text)
        operator.answer("Cancel")
        manage(host, "POST", f"{path}/stop")

    manage(host, "POST", "/catalog/ads/upsert", {"items": [{"item_id": IMAGE, "title": "no embedding"}]})
    page, operator.refusals = operator.open(), {404}  # of a preview that meets the unloading
    choice = operator.panel("Try a request").get_by_role("combobox", name="Version")
    operator.run(json.dumps({"filter": "brand = 'odd'", "vector": [1] * 8}))
    expect(operator.row("Versions", "10")).to_contain_text("in store")
    operator.confirm("Load version 10", "Load")
    expect(operator.row("Versions", "10")).to_contain_text("loaded")
    expect(operator.row("Withheld by version 10", IMAGE)).to_contain_text("needs 8 numbers")
    choice.select_option("10")
    expect_results("10")
    choice.select_option("")

    expect_warning("Promote version 10", f"arm “{IMAGE}” will move to version 10", mode="ann")
    expect_warning("Promote version 10", "will be suspended, as version 10 lacks the mode", mode="generative")
    expect_warning("Promote version 10", "its users stay on the versions that its arms name", version="10")
    expect_warning("Unload version 10", "has an arm on this version", version="10")
    expect_results("9")
    assert default() == "9"

    operator.confirm("Promote version 10", "Promote")
    operator.told("Version 10 is now the default.")
    expect_results("10")
    assert default() == "10"
    manage(host, "PUT", "/models/ads/9/set-default")  # as another operator would
    operator.look_again()
    expect_results("9")
    manage(host, "PUT", "/models/ads/10/set-default")
    operator.look_again()
    operator.confirm("Roll back to version 9", "Roll back")
    expect(operator.row("Versions", "9")).to_contain_text("default")
    expect(operator.button("Unload version 9")).to_have_count(0)

    choice.select_option("10")
    expect_results("10")
    operator.confirm("Unload version 10", "Unload")
    operator.told("Version 10 is unloaded.")
    expect(operator.row("Versions", "10")).to_contain_text("in store")
    expect_results("9")
    assert [one["modelVersion"] for one in manage(host, "GET", "/models/ads/all")] == ["9"]
