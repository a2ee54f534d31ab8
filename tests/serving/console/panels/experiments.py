"""Starting, reading and stopping experiments."""

import re
from urllib.parse import quote

import pytest

from silvergrace.serving.experiments.assignment import assign, user_key
from tests.serving.console.stage import FORMULA, IMAGE, SCRIPT, expect, manage
from tests.serving.hosts import wait_until

ARMS = [{"name": FORMULA, "weight": 1}, {"name": IMAGE, "weight": 1, "mode": "ann"}]


def start_experiment(host, name, users, **metrics):
    """`users` are the arms' numbers of users. Most of the second arm's click, and few of the first's."""
    path = f"/experiments/ads/{quote(name, safe='')}"
    manage(host, "PUT", path, {"arms": ARMS, **metrics})
    outcomes = []
    for arm, count in enumerate(users):
        chosen = [one for one in map(str, range(300)) if assign(user_key(f"ads/{name}", one), [1, 1]) == arm][:count]
        host.infer([{"user_id": one, "k": 1} for one in chosen])
        outcomes += [{"user_id": one, "metric": SCRIPT} for one in chosen[: count * (1, 9)[arm] // 10]]
        outcomes += [{"user_id": one, "metric": "views", "value": 1 + int(one) % 3} for one in chosen]
    manage(host, "POST", f"{path}/outcomes", {"outcomes": outcomes})
    wait_until(lambda: tuple(arm["users"] for arm in manage(host, "GET", path)["analysis"]["arms"]) == users)
    return path


def test_experiments_are_judged_drawn_and_stopped(operator, host):
    manage(host, "POST", start_experiment(host, "skewed", (80, 8)) + "/stop")
    page, panel, name = operator.open(), operator.panel("Experiments"), "a+b"
    expect(panel).to_contain_text("Sample ratio mismatch")
    expect(panel).to_contain_text("Inconclusive")

    metrics = {"ratios": {"rate": [SCRIPT, "views"]}, "caps": {"views": 0.5}, "primary": "rate"}
    path = start_experiment(host, name, (100, 100), **metrics)
    operator.look_again()
    expect(panel.get_by_role("option")).to_have_text([f"{name} (running)", "skewed (stopped)"])
    expect(panel.locator(".verdict .good")).to_have_text(f"Winner: {IMAGE}")
    expect(panel).to_contain_text("Sample ratio fits")
    expect(operator.row("Arms", IMAGE)).to_contain_text("anndefault50.0%100100100")
    headings = [f"rateprimaryWinner: {IMAGE}", f"{SCRIPT}secondaryWinner", "viewssecondaryInconclusive"]
    expect(panel.locator(".metric .summary")).to_contain_text(headings)
    expect(panel.locator(".metric .summary .good")).to_have_count(1)
    expect(panel.locator(".metric")).to_contain_text([f"The ratio of {SCRIPT} to views", "", "Capped at 2.00"])
    clicks = manage(host, "GET", path)["analysis"]["metrics"][1]["arms"][1]
    (low, high), row = clicks["difference_interval"], operator.row(SCRIPT, IMAGE)
    shown = re.findall(r"\d+\.\d+", " ".join(row.get_by_role("cell").all_inner_texts()[3:]))
    figures = [0.8, low, high, clicks["detectable_difference"], 100 * clicks["detectable_lift"]]
    assert list(map(float, shown)) == pytest.approx(figures, rel=0.01)
    zero, begin, end = (
        float(row.locator(mark).get_attribute(edge).rstrip("%"))
        for mark, edge in [(".zero", "x1"), (".good .interval", "x1"), (".good .interval", "x2")]
    )
    assert (begin - zero) / (end - zero) == pytest.approx(low / high)

    manage(host, "PUT", path, {"arms": [ARMS[0], ARMS[1] | {"weight": 0}]})
    operator.look_again()
    expect(panel).to_contain_text("A change of weights moved 100 users")
    expect(panel.locator(".verdict .good")).to_have_text(f"Winner: {IMAGE}")

    page.get_by_role("combobox", name="Experiment").select_option("skewed")
    expect(panel).to_contain_text(re.compile(r"“a\+b” is running now.*Sample ratio mismatch", re.S))
    operator.press(f"Show it: {name}")
    operator.confirm(f"Stop experiment {name}", "Stop")
    expect(panel.get_by_text("stopped", exact=True)).to_be_visible()
    assert manage(host, "GET", path)["status"] == "stopped"


def test_an_experiment_is_started_with_its_metrics(operator, host):
    def fill(row, **fields):
        for label, value in fields.items():
            form.get_by_role("group", name=row).get_by_label(label).fill(value)

    page, operator.refusals = operator.open(), {400}
    form, name = page.get_by_role("form", name="New experiment"), page.get_by_label("Experiment's name")
    page.get_by_text("Start an experiment").click()
    for button in ("Add an arm", "Add a ratio", "Add a ratio", "Add a cap"):
        operator.press(button)
    fill("arm 2", Name=IMAGE, Weight="25")
    fill("arm 3", Name=IMAGE, Weight="25")
    form.get_by_role("group", name="arm 2").get_by_label("Mode").select_option("ann")
    form.get_by_role("group", name="arm 3").get_by_label("Version").select_option("9")
    for row in ("ratio 1", "ratio 2"):
        fill(row, Name="__proto__", Numerator=SCRIPT, Denominator='a "view"')
    fill("cap 1", Metric="revenue", Quantile="0.95")
    page.get_by_label("Primary metric").fill("__proto__")
    for text in ("..", "a/../b", "50%", IMAGE, "new+1"):
        name.fill(text)
        name.press("Enter")
        expect(form.get_by_role("alert")).to_contain_text("Two ratios" if text == "new+1" else f"“{text}” cannot name")
    form.get_by_role("group", name="ratio 2").get_by_role("button").click()
    operator.confirm("Start", "Start")
    operator.told("two arms have the same name", "bad")

    fill("arm 3", Name=FORMULA)
    operator.press("Start")
    expect(operator.dialog).to_contain_text(f"50.0% to “control”, 25.0% to “{IMAGE}”, 25.0% to “{FORMULA}”")
    operator.answer("Start")
    expect(operator.row("Arms", FORMULA)).to_contain_text("default925.0%")
    expect(page.get_by_text("Start an experiment")).to_be_hidden()
    started = manage(host, "POST", "/experiments/ads/new+1/stop")
    arms = [("control", 50, None, None), (IMAGE, 25, "ann", None), (FORMULA, 25, None, "9")]
    assert [tuple(arm.values()) for arm in started["arms"]] == arms
    metrics = [{"__proto__": [SCRIPT, 'a "view"']}, {"revenue": 0.95}, "__proto__"]
    assert [started[field] for field in ("ratios", "caps", "primary")] == metrics
