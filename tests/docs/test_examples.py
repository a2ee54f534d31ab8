"""Each page's examples run as written, in order, in a folder that holds the demo."""

import json
import re
import shutil
import tomllib

import pytest

import silvergrace
from silvergrace.publish.config_file import load_config
from silvergrace.rules.parser import parse
from tests.docs.pages import PAGES, examples
from tests.docs.reader import Reader

# Their examples train a model, start a host or run many commands.
SLOW = {"README.md", "docs/capacity.md", "docs/experiments.md", "docs/requests.md", "docs/serving.md"}
SLOW |= {"docs/artifact.md", "docs/models.md", "docs/publishing.md"}
WITH_EXAMPLES = [
    pytest.param(page, marks=[pytest.mark.slow] if page in SLOW else [])
    for page in PAGES
    if any(language for language, _ in examples(page))
]


def check_json(code, model):
    example = json.loads(code)
    if "ids" in example:
        assert example.keys() == model.retrieve([{}])[0].to_dict().keys()
    else:
        assert len(model.retrieve([example])[0].ids) == example["k"]


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_the_examples_run(page, demo, tmp_path, monkeypatch, capsys):
    if not shutil.which("curl") and any("curl " in code for language, code in examples(page) if language):
        pytest.skip("needs curl")
    shutil.copytree(demo, tmp_path / "demo")
    monkeypatch.chdir(tmp_path)
    with Reader() as reader:
        for language, code in examples(page):
            match language:
                case "sh":
                    counts = [len(answer["ids"]) for answer in reader.shell(code) if "ids" in answer]
                    assert counts == [int(k) for k in re.findall(r'"k": (\d+)', code)]
                case "python":
                    reader.python(code)
                    if "print(" in code:
                        assert "'ad-" in capsys.readouterr().out, code
                case "json":
                    check_json(code, silvergrace.load("demo/model.pt"))
                case "toml":
                    assert load_config(tomllib.loads(code)) != load_config(None)
                case "sql":
                    assert parse(code).tests
                case _:
                    assert language == "", f"nothing runs an example in {language}"


def test_a_failing_example_would_be_seen():
    with Reader() as reader, pytest.raises(AssertionError, match="No such command"):
        reader.shell("silvergrace punish\ntrue\n")
