import json
import re
from collections import Counter
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import silvergrace
from silvergrace.cli import main
from silvergrace.publish import build
from silvergrace.publish.compare import protocols
from silvergrace.publish.compare.arms import SERVED
from silvergrace.publish.compare.flow import compare
from silvergrace.publish.compare.page import render
from silvergrace.publish.config_file import config_to_dict
from silvergrace.publish.training.provenance import validation_use
from tests.custom_modules import Moody
from tests.docs.pages import table
from tests.histories import SMALL, topic_texts, topic_walks

ITEMS, USERS, DAY = 150, 160, 86_400
BEGINS = 1_700_000_000
DAYS = [0, 1, 2, 3, 4, 5, 5]  # the last two events are one basket
WALKS = topic_walks(ITEMS - 1, 10, USERS, len(DAYS))
WALKS[:12, -1] = ITEMS - 1  # an item that only the held-out events name
COUNTRIES = ["US", "FR", "DE", None] * (USERS // 4)
CATALOG = {
    "item_id": [f"i{item}" for item in range(ITEMS)],
    "text": topic_texts(ITEMS, 10),
    "targeting": ["country = 'US'" if item % 3 == 0 else None for item in range(ITEMS)],
    "end": [BEGINS + (5 if item % 7 == 0 else 6) * DAY for item in range(ITEMS)],
}


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += f" {data}"


def events(walks):
    return pa.table(
        {
            "user_id": np.repeat(np.arange(USERS), len(DAYS)),
            "item_id": [f"i{item}" for item in walks.flat],
            "timestamp": np.tile(BEGINS + np.array(DAYS) * DAY, USERS),
            "click": walks.flatten() % 2,
        }
    )


def publish(folder, walks, name):
    tables = {"events": events(walks), "users": folder / "users.parquet"}
    config = config_to_dict(SMALL)
    config["ranker"]["tasks"] = ["click"]
    config["training"]["positives"] = ""
    return build(pa.table(CATALOG), **tables, config=config, holdout=True, out=folder / name, device="cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    pq.write_table(events(WALKS), folder / "<img src=x>.parquet")
    pq.write_table(pa.table({"user_id": range(USERS), "country": COUNTRIES}), folder / "users.parquet")
    publish(folder, WALKS, "<script>.pt")
    return folder


@pytest.fixture(scope="module")
def report(folder):
    tables = ["--events", folder / "<img src=x>.parquet", "--users", folder / "users.parquet"]
    with pytest.raises(SystemExit) as status:
        main([*map(str, ["compare", folder / "<script>.pt", *tables, "--exclude-seen", "--out", folder / "report"])])
    assert status.value.code == 0
    return json.loads((folder / "report" / "report.json").read_text())


def recall(answers, baskets, k):
    return np.mean([len(set(ids[:k]) & set(basket)) / len(set(basket)) for ids, basket in zip(answers, baskets)])


def eligible(user):
    """On the last day, with the user's earlier items excluded."""
    allowed = (item for item in range(ITEMS) if item % 7 and (item % 3 or COUNTRIES[user] == "US"))
    return [item for item in allowed if item not in WALKS[user, :5]]


@pytest.mark.slow
def test_held_out_events_reach_no_stage_of_a_publish(folder):
    def published(walks):
        manifest = publish(folder, walks, "other.pt")
        del manifest["training"]["cleaning"]["left_out"]  # which counts the whole table's rows
        return torch.jit.load(folder / "other.pt").state_dict(), manifest | {"catalog_as_of": None, "publish": None}

    walks = WALKS.copy()
    walks[:, 4] = walks[:, 3]  # only the validation events repeat, which gives the ranker something to learn
    weights, manifest = published(walks)
    assert manifest["training"]["ranker"]["learned"]
    assert manifest["training"]["tasks"]

    walks[:, 5:] = np.random.default_rng(1).integers(ITEMS, size=(USERS, 2))
    same_weights, same_manifest = published(walks)
    torch.testing.assert_close(same_weights, weights, atol=0, rtol=0)
    assert same_manifest == manifest

    walks[0, 2] += 1  # one training event is enough to show
    assert published(walks)[1]["checksums"] != manifest["checksums"]


@pytest.mark.parametrize("arm", SERVED)
def test_an_arm_scores_what_the_model_answers(folder, report, arm):
    walks = [[f"i{item}" for item in walk] for walk in WALKS]
    asked = {"time": BEGINS + 5 * DAY, "k": 100, **SERVED[arm]}
    responses = silvergrace.load(folder / "<script>.pt").retrieve(
        {"history": walk[:5], "exclude": walk[:5], "user": {"country": country}, **asked}
        for walk, country in zip(walks, COUNTRIES)
    )
    answers, figures = [response.ids for response in responses], report["arms"][arm]
    for k in (10, 100):
        assert figures[f"recall@{k}"] == pytest.approx(recall(answers, [walk[5:] for walk in walks], k), abs=0.004)
    assert figures["coverage@100"] == len({item for ids in answers for item in ids}) / ITEMS
    assert figures["fill"] == 1
    assert figures["latency_ms"].keys() == {"p50", "p95"}
    if arm == "hybrid":
        searched = np.concatenate([response.sources for response in responses]) == "ann"
        assert figures["fallback_share@100"] == pytest.approx(searched.mean(), abs=0.004)


def test_the_baselines_keep_to_eligible_items(report):
    counts, baskets = Counter(WALKS[:, :5].flat), WALKS[:, 5:]
    popular = [sorted(eligible(user), key=lambda item: -counts[item]) for user in range(USERS)]
    # Items with equal counts may come in any order.
    worst, best = (
        [
            sorted(items, key=lambda item: (-counts[item], (item in basket) == last))
            for items, basket in zip(popular, baskets)
        ]
        for last in (True, False)
    )
    assert recall(worst, baskets, 10) <= report["arms"]["popularity"]["recall@10"] <= recall(best, baskets, 10)
    assert report["protocol"]["eligible_targets"] == sum(len(set(a) & set(b)) for a, b in zip(popular, baskets))
    assert report["arms"]["exact"]["fill"] == report["arms"]["popularity"]["fill"] == 1
    assert report["overlap"]["@10"]["exact"]["ann_unranked"] > 0.99  # so small a catalog is searched whole


def test_a_model_that_learned_beats_popularity(report):
    assert report["differences"]["hybrid"]["popularity"]["ndcg@10"]["interval"][0] > 0
    assert report["verdict"][-1]["winner"] == "hybrid"
    assert (report["protocol"]["scored"], report["protocol"]["learned_from_scored"]) == ("last", False)


def test_new_items_are_those_without_training_events(report):
    new = ~np.isin(WALKS[:, 5:], WALKS[:, :4])
    assert report["slices"]["new_items"]["new"]["users"] == new.any(1).sum() >= 12


@pytest.mark.slow
def test_validation_scores_the_event_before_and_never_reads_the_last(folder, tmp_path, monkeypatch):
    # Whether so small a log teaches the ranker anything is up to chance.
    monkeypatch.setattr(protocols, "validation_use", lambda *given: validation_use(*given) | {"trained_ranker": True})
    changed = WALKS.copy()
    changed[:, 5:] = 1
    report = compare(folder / "<script>.pt", events(changed), validation=True, out=tmp_path)
    responses = silvergrace.load(folder / "<script>.pt").retrieve(
        {"history": [f"i{item}" for item in walk[:4]], "time": BEGINS + 4 * DAY} for walk in WALKS
    )
    expected = recall([response.ids for response in responses], [[f"i{walk[4]}"] for walk in WALKS], 10)
    assert report["arms"]["hybrid"]["recall@10"] == pytest.approx(expected, abs=0.007)
    assert (report["protocol"]["scored"], report["protocol"]["learned_from_scored"]) == ("validation", True)
    assert "The model learned from these events: they chose its epoch" in (tmp_path / "report.html").read_text()
    assert report["protocol"]["unfair_arms"] == ["hybrid", "ann", "generative", "generative_unranked"]
    assert "cannot tell" in report["verdict"][-1]["answer"]
    assert any("--users" in warning for warning in report["warnings"])


def test_refusals_leave_an_earlier_report(folder, report, tmp_path):
    model, shorter = folder / "<script>.pt", events(WALKS).filter(np.tile(np.array(DAYS) < 5, USERS))
    with pytest.raises(silvergrace.InputError, match="not the log"):
        compare(model, shorter, out=folder / "report")
    with pytest.raises(silvergrace.InputError, match="is not a folder"):
        compare(model, events(WALKS), out=model)
    build(pa.table({"item_id": ["i0"], "embedding": [[1.0, 0.0]]}), out=tmp_path / "vectors.pt", device="cpu")
    with pytest.raises(silvergrace.InputError, match="without events"):
        compare(tmp_path / "vectors.pt", events(WALKS), out=folder / "report")
    assert json.loads((folder / "report" / "report.json").read_text()) == report


@pytest.mark.gpu
def test_a_gpu_gives_the_figures_of_a_cpu(folder, report, tmp_path):
    users = folder / "users.parquet"
    on_cpu = compare(folder / "<script>.pt", events(WALKS), users=users, exclude_seen=True, out=tmp_path, device="cpu")
    assert report["protocol"]["backend"] == "triton"
    for arm, figures in on_cpu["arms"].items():
        assert report["arms"][arm]["ndcg@10"] == pytest.approx(figures["ndcg@10"], abs=0.01)


def test_the_page_loads_nothing_and_keeps_names_as_text(folder, report):
    page = Page((folder / "report" / "report.html").read_text())
    assert not page.tags & {"script", "img", "link", "iframe", "object", "a"}
    assert not page.attributes & {"src", "href", "xlink:href"}
    assert {"svg", "path", "text"} <= page.tags  # the plots are inline, and their labels are text
    for text in ("<script>.pt", "<img src=x>.parquet", "hybrid is ahead of popularity.", "did not learn from them"):
        assert text in page.text
    assert f"{report['arms']['generative_unranked']['ndcg@10']:.4f}" in page.text
    assert not re.search(r"\b(lift|clicks?|revenue|nan)\b", page.text, re.IGNORECASE)


def test_the_plots_ignore_a_users_matplotlib_settings(report):
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path", "text.color": "red"}):
        page = render(report)
    assert "#ff0000" not in page
    assert ">generative_unranked</text>" in page


def test_a_user_with_no_history_and_nothing_eligible_gets_a_report(folder, tmp_path):
    """From a model that was indexed again, with a ranker that we did not train."""
    build(pa.table(CATALOG), from_model=folder / "<script>.pt", ranker=Moody(ranks=True), out=tmp_path / "own.pt")
    late = pa.table({"user_id": ["new"], "item_id": ["i1"], "timestamp": [BEGINS + 9 * DAY]})
    report = compare(tmp_path / "own.pt", late, out=tmp_path)
    assert report["warnings"][0].startswith("The ranker is your own")
    assert [report["arms"]["hybrid"][name] for name in ("recall@100", "fill", "coverage@10")] == [0, None, 0]
    assert list(report["slices"]["history_length"]) == ["0"]
    assert Page((tmp_path / "report.html").read_text()).text.count("No clear difference") == 6


def test_the_manual_lists_what_a_report_holds(report):
    def listed(header):
        return {name for names, *_ in table("docs/experiments.md", header) for name in names}

    assert listed("Key | Holds") == report.keys()
    assert listed("Arm | Results") == report["arms"].keys() | {"trending", "against"}
    assert listed("Slice | Groups") == report["slices"].keys()
    assert listed("Figure | Meaning") <= report["arms"]["hybrid"].keys()
