import json
import sys
from xml.etree import ElementTree

import pyarrow.parquet as pq
import pytest
import torch

import benchmarks.__main__
from benchmarks import ann, growth, plots, replay, training
from benchmarks.ann.catalog import Catalog
from benchmarks.report import WrongAnswerError, require_alike
from silvergrace.layers import pipeline
from silvergrace.publish.training.distillation import Student
from tests.released import models

ROWS = {
    "decoder": {"wide_ms", "small_ms", "wide_compiled_ms", "cross_attention_x", "self_attention_x", "beam_yield"},
    "ann": {"filtered_b16_ms", "filtered_b128_ms", "bloom_b16_ms", "recall_min", "recall_worst_ms", "cpu_vs_faiss_x"},
    "compression": {"wide_ms", "gemv_x", "tree_x", "weights_x", "recall_kept"},
    "requests": {"plain_b16_ms", "candidates_x", "campaigns_x", "fields_x", "circles_x", "fields_b16_host_ms"},
    "training": {"towers_epoch_s", "decoder_epoch_s"},
    "growth": {"2k_build_s", "20k_buffers_mb", "20k_pass1_recall"},
}


def run(monkeypatch, main, *arguments):
    monkeypatch.setattr(sys, "argv", ["benchmarks", *map(str, arguments)])
    main()


@pytest.mark.parametrize(
    "suite", [pytest.param(name, marks=[] if name == "ann" else pytest.mark.slow) for name in ROWS]
)
def test_a_small_suite_passes_its_checks_and_gives_its_rows(suite, monkeypatch, tmp_path):
    run(monkeypatch, benchmarks.__main__.main, suite, "--small", "--device", "cpu", "--json", tmp_path / "rows.json")
    result = json.loads((tmp_path / "rows.json").read_text())
    assert set(result) == {"device", "commit", "versions", "rows"}
    assert all(result["rows"][name] > 0 for name in ROWS[suite])
    if suite in ("growth", "training", "compression", "requests"):
        with pytest.raises(SystemExit, match="2"):
            run(monkeypatch, plots.main, tmp_path / "rows.json", tmp_path / "plot.svg")
    else:
        run(monkeypatch, plots.main, tmp_path / "rows.json", tmp_path / "plot.svg")
        assert "silvergrace" in "".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())


@pytest.mark.slow
def test_replay_takes_a_users_model_requests_and_catalog(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(replay, "BATCHES", (2,))
    monkeypatch.setattr(replay, "TURNS", 1)
    requests, items = tmp_path / "requests.jsonl", tmp_path / "items.parquet"
    requests.write_text("\n".join(map(json.dumps, models.REQUESTS)))
    pq.write_table(models.items(), items)
    arguments = "replay", models.artifact_path(1), requests, "--items", items, "--device", "cpu"
    run(monkeypatch, benchmarks.__main__.main, *arguments, "--json", tmp_path / "rows.json")
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert rows["hybrid_numba_b2_ms"] > 0
    assert 0 < rows["trie_beam_yield"] < rows["exact_beam_yield"] <= 1
    requests.write_text("{")
    with pytest.raises(SystemExit, match="2"):
        run(monkeypatch, benchmarks.__main__.main, *arguments)
    assert "one JSON object a line" in capsys.readouterr().err


def test_a_search_that_ignores_its_filter_gets_no_time(monkeypatch):
    unfiltered = pipeline.Constraints
    monkeypatch.setattr(pipeline, "Constraints", lambda *given: unfiltered(*given[:3], -given[3][:, :1].abs()))
    with pytest.raises(WrongAnswerError, match="passes its filter"):
        ann.run(True, torch.device("cpu"))


def test_a_search_that_returns_any_eligible_items_gets_no_time(monkeypatch):
    requests = Catalog.requests
    monkeypatch.setattr(Catalog, "requests", lambda catalog, queries, *rest: requests(catalog, -queries, *rest))
    with pytest.raises(WrongAnswerError, match="exact neighbours"):
        growth.run(True, torch.device("cpu"))


@pytest.mark.slow
def test_a_decoder_that_learns_nothing_gets_no_time(monkeypatch):
    monkeypatch.setattr(Student, "batch", lambda *given: [])
    with pytest.raises(WrongAnswerError, match="the decoder beats"):
        training.run(True, torch.device("cpu"))


@pytest.mark.parametrize("found", [[range(9)], [[*range(8), 20, 21]]], ids=["fewer", "others"])
def test_answers_are_alike_only_up_to_rounding(found):
    require_alike([[*range(9), 20]], [range(10)], "one may differ")
    with pytest.raises(WrongAnswerError):
        require_alike(found, [range(10)], "they are alike")
