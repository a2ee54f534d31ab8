import gzip
import io
import json
import sys

import pytest

from tests.savings import SAVINGS

REQUEST = json.dumps({"vector": [1, 0], "user": {"country": "Köln"}}, indent=2, ensure_ascii=False)


@pytest.fixture
def explain(run, model_file, tmp_path):
    def explain(content, *words):
        (tmp_path / "request.json").write_bytes(content)
        return run("explain", model_file, tmp_path / "request.json", *words, "--device", "cpu")

    return explain


@pytest.mark.parametrize("saving", SAVINGS)
def test_one_object_is_printed(explain, saving):
    status, printed, _ = explain(SAVINGS[saving](REQUEST), "7")
    assert (status, printed.count("\n")) == (0, 1)
    assert json.loads(printed) == {
        "reason": "targeting_false",
        "detail": "The item's targeting is false for this user: country = 'US' is false, as the user's country is "
        "'Köln'.",
        "clauses": [{"clause": "country = 'US'", "verdict": "false", "values": {"country": ["Köln"]}}],
    }


def test_standard_input(run, model_file, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(REQUEST.encode()))))
    found = json.loads(run("explain", model_file, "-", "007").out)
    assert (found["reason"], found["rank"], found["score"]) == ("returned", 1, pytest.approx(3))


@pytest.mark.parametrize("words", [["-1"], ["-xh3"], ["--x=1"], [""]])
def test_an_id_may_look_like_an_option(explain, words):
    assert json.loads(explain(REQUEST.encode(), *words).out)["detail"].startswith(f"Item {words[0]!r} was not")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "request.json: this is not valid JSON"),
        (b"{}\n{}\n", "Write one whole JSON object, and nothing else."),
        (b"[{}]", "request.json: expected an object"),
        (b'{"k": 0}', "request.json, field k"),
        (b'{"vector": [1]}', "request.json, field vector"),
        pytest.param(gzip.compress(b" " * 10**7)[:-9], "request.json: this is longer than the limit", id="bomb"),
    ],
)
def test_a_bad_request_is_a_mistake(explain, content, message):
    status, printed, error = explain(content, "7")
    assert (status, printed) == (2, "")
    assert message in error
