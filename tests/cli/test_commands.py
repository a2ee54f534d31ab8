import importlib.metadata
import json
import re
import shlex
import subprocess
import sys

import pytest

import silvergrace
from silvergrace.publish import demo


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "silvergrace", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in ("demo", "publish", "query", "inspect"))
    assert not re.search(r"\w\.\.\.$", done.stdout, re.MULTILINE), "a command's summary is cut short"
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "pyarrow", "numba"}


def test_version(run):
    assert run("--version") == (0, f"silvergrace {importlib.metadata.version('silvergrace')}\n", "")


def test_publish_keeps_its_notes_off_standard_output(run, items_file, tmp_path):
    out = tmp_path / "model.pt"
    status, printed, notes = run("publish", "--items", items_file, "--out", out, "--seed", 3, "--device", "cpu")
    assert status == 0
    assert printed.startswith(f"Published {out}: 3 items")
    assert len(printed.splitlines()) == 1
    assert "Read 3 items" in notes
    assert silvergrace.load(out).retrieve([{"vector": [1, 0], "user": {"country": "US"}}])[0].ids == ["007", "7"]


GOOD = "item_id,embedding,targeting\na,[1],\n"


@pytest.mark.parametrize(
    ("option", "name", "content", "place"),
    [
        ("--items", "bad.csv", GOOD + "a,[2],\n", "bad.csv, row 3, field item_id"),
        ("--items", "bad.csv", GOOD + "\nb,[NaN],\n", "bad.csv, row 4, field embedding: item 'b'"),
        ("--items", "bad.csv", GOOD + "b,[2],country = US\n", "bad.csv, row 3, field targeting"),
        ("--items", "bad.csv", GOOD.replace("targeting", "targetting"), "bad.csv, header, field targetting"),
        ("--items", "gone.csv", None, "gone.csv: No such file"),
        ("--events", "bad.csv", "user_id,item_id,timestamp\nu,7,[/b]\n", "bad.csv, row 2, field timestamp: '[/b]'"),
        ("--config", "bad.toml", "[index]\nprobse = 1", "bad.toml, key index.probse"),
        ("--from", "bad.pt", "not a model", "bad.pt"),
    ],
)
def test_bad_input_exits_2_and_leaves_the_model(run, items_file, model_file, tmp_path, option, name, content, place):
    out = tmp_path / "out" / "model.pt"
    out.parent.mkdir()
    out.write_bytes(model_file.read_bytes())
    if content is not None:
        (tmp_path / name).write_text(content)
    options = {"--items": items_file, "--out": out, option: tmp_path / name}
    status, printed, message = run("publish", *(word for pair in options.items() for word in pair))
    assert (status, printed) == (2, "")
    assert f"error: {tmp_path}/{place}" in message
    assert list(out.parent.iterdir()) == [out]
    assert out.read_bytes() == model_file.read_bytes()


def test_bad_arguments_exit_2(run, items_file, model_file, tmp_path):
    publish = ["publish", "--items", items_file, "--out", tmp_path / "model.pt"]
    for args, word in [
        (publish[:3], "--out"),
        ([*publish, "--epochs", 0], "--epochs"),
        ([*publish, "--device", "abacus"], "abacus"),
        (["query", tmp_path / "gone.pt", items_file], "gone.pt"),
        (["query", model_file, tmp_path / "gone.jsonl"], "gone.jsonl"),
        (["inspect", items_file], "items.csv"),
        (["inspect", tmp_path], tmp_path.name),
        (["demo", "--out", items_file], "is a file"),
    ]:
        status, printed, message = run(*args)
        assert (status, printed) == (2, ""), args
        assert word in message, args


def test_inspect(run, model_file):
    manifest = silvergrace.load(model_file).manifest
    assert json.loads(run("inspect", model_file, "--json").out) == manifest
    status, summary, _ = run("inspect", model_file)
    rows = [line.split() for line in summary.splitlines()]
    assert status == 0
    assert rows[0] == [str(model_file)]  # whose [red] is not taken for markup
    assert ["model", "version", manifest["model_version"]] in rows
    assert ["items", "3"] in rows
    assert rows[-1] == ["index.probes", "5"]


def test_the_demo_and_the_commands_that_it_suggests(run, tmp_path, monkeypatch):
    monkeypatch.setattr("silvergrace.cli.demo.generate_world", lambda: demo.generate_world(users=60))
    monkeypatch.chdir(tmp_path)
    status, shown, _ = run("demo", "--device", "cpu")
    assert status == 0
    assert "made up" in shown
    assert all(shown.count(mode) == 3 for mode in ("hybrid, ranked", "ann, unranked", "generative, unranked"))

    query, inspect, publish = (shlex.split(line)[1:] for line in shown.splitlines() if line.startswith("  silvergrace"))
    answers = [json.loads(line) for line in run(*query, "--device", "cpu").out.splitlines()]
    assert [len(answer["ids"]) for answer in answers] == [10] * demo.REQUESTS
    assert run(*publish, "--epochs", 1, "--holdout", "--device", "cpu").status == 0
    summary = run(*inspect).out
    assert ["holdout", "true"] in [line.split() for line in summary.splitlines()]
    assert re.search(r"log.latest +2025-", summary)
