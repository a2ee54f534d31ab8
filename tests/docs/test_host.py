"""The manual's routes and metrics are those of a real host."""

import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.docs.pages import prose, table
from tests.serving.hosts import serving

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
