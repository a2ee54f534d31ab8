"""The manual's routes and metrics are those of a real host, and its auction runs against one."""

import json
import re
import runpy
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.docs.pages import prose, table
from tests.serving.hosts import ROOT, serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def host(demo):
    with serving(demo / "model.pt") as host:
        yield host


def unnamed(path):
    return re.sub(r"{\w+}", "{}", path)


def routes_shown():
    """A route without a method has that of the one before it, and a part in brackets may be left out."""
    text = "".join(prose(f"docs/{page}.md") for page in ("serving", "experiments", "replicas"))
    for row in re.findall(r"^\| (`[A-Z]+ /.*?) \|", text, re.M):
        method = None
        for named, path in re.findall(r"`(?:([A-Z]+) )?(/[^`?]*)", row):
            method = named or method
            yield method, unnamed(re.sub(r"\[.*\]", "", path))
            yield method, unnamed(re.sub(r"[][]", "", path))


def test_the_routes(host):
    served = {
        (method.upper(), unnamed(path))
        for port in ("inference", "management")
        for path, methods in host.call("GET", "/api-description", port=port).json["paths"].items()
        for method in methods
    }
    assert set(routes_shown()) - served == {("GET", "/")}  # the console is no part of the API
    assert served - set(routes_shown()) == set()


def test_the_metrics(host):
    assert host.predict({"user": {"country": "US"}}, "model").status == 200
    assert host.manage("POST", "/catalog/model/delete", body={"item_ids": ["ad-0001"]}).status == 200
    shown = {name: set(re.findall(r"\w+", labels)) for (name,), labels, _ in table("docs/serving.md", "Metric")}
    families = text_string_to_metric_families(host.call("GET", "/metrics", port="metrics").body.decode())
    served = {
        family.name.removeprefix("silvergrace_") + "_total" * (family.type == "counter"): sample.labels.keys() - {"le"}
        for family in families
        for sample in family.samples
    }
    assert served == {name: labels for name, labels in shown.items() if name in served}
    assert shown.keys() - served.keys() <= {"shed_total", "restarts_total"}  # which begin with their first event


def test_the_auction_passes_no_budget_and_no_frequency_cap(host, demo, capsys):
    example = runpy.run_path(ROOT / "examples/auction.py")
    requests = [json.loads(line) for line in (demo / "requests.jsonl").read_text().splitlines()[:6]]
    example["main"](f"http://{host.addresses['inference']}/predictions/model", requests)
    spent, seen = Counter(), Counter()
    for sale in map(json.loads, capsys.readouterr().out.splitlines()):
        item = host.manage("GET", f"/catalog/model/items/{sale['id']}").json["item"]
        assert example["RESERVE"] <= sale["price"] <= round(100 * item["bid"])
        spent[item["campaign_id"]] += sale["price"]
        seen[sale["user_id"], item["advertiser_id"]] += 1
    assert example["BUDGET"] - example["RESERVE"] < max(spent.values()) <= example["BUDGET"]  # so both did bind
    assert max(seen.values()) == example["FREQUENCY_CAP"]
