"""Trying a request, and explaining an item."""

import json

import pytest

from tests.serving.console.stage import EVEN, FORMULA, IMAGE, ODD, ODD_BRAND, ODD_ID, SCRIPT, TITLES, expect
from tests.serving.hosts import REQUEST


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
    operator.open()
    operator.run(ODD_BRAND)
    operator.expect_results(TITLES)
    assert set(operator.mode("hybrid").locator(".title").all_inner_texts()) == {SCRIPT, IMAGE, FORMULA}
    operator.run(f'{ODD_BRAND[:-1]}, "exclude": [{ODD}]}}')
    operator.expect_results([ODD_ID, EVEN])


def test_an_item_is_explained_paused_and_resumed(operator, host):
    page = operator.open()
    explanation = page.locator("#explanation")
    operator.run(ODD_BRAND)
    operator.expect_results(TITLES)
    with page.expect_request("**/explain/ads") as sent:
        operator.mode("generative").get_by_role("button", name=SCRIPT).press("Enter")
    assert sent.value.post_data_json["request"]["mode"] == "generative"
    expect(explanation).to_contain_text(f"returned {ODD_ID} in generative")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(explanation).to_contain_text(f"paused {ODD_ID}")
    operator.expect_results([EVEN, ODD])
    assert sorted(host.predict(ODD_BRAND).json["ids"]) == [EVEN, ODD]
    operator.press(f"Resume item {ODD_ID}", "Explain an item")
    operator.expect_results(TITLES)

    page.get_by_role("textbox", name="Item id").fill("sku-1")
    operator.panel("Explain an item").get_by_role("combobox").select_option("ann")
    operator.press("Explain")
    expect(explanation).to_contain_text("targeting unknown sku-1 in ann")
    expect(explanation).to_contain_text("country")


def test_results_keep_the_request_that_made_them(operator):
    page = operator.open()
    panel, explanation = operator.panel("Try a request"), page.locator("#explanation")
    operator.run(ODD_BRAND)
    operator.expect_results(TITLES)
    page.get_by_label("Request, in JSON").fill('{"filter": "price < 0"}')
    expect(panel).to_contain_text(f"Not run yet. The results are for {ODD_BRAND}")
    operator.mode("ann").get_by_role("button", name=FORMULA).click()
    expect(explanation).to_contain_text(f"returned {ODD} in ann")
    expect(explanation).to_contain_text(f"On version 9, for {ODD_BRAND}")
    operator.by_id("Pause", "Item", EVEN)  # which runs it again
    operator.expect_results([ODD_ID, ODD])
    operator.press("Run")
    expect(explanation).to_contain_text(f"filtered {ODD} in ann")
    expect(panel).not_to_contain_text("Not run yet")
