import re
import runpy
import sys

import pyarrow.parquet as pq
import pytest

from tests.docs.pages import ROOT
from tests.worlds import catalog, events_for

pytest.importorskip("transformers")


@pytest.mark.slow
def test_the_published_tiger_finds_what_generate_does(tmp_path, monkeypatch, capsys):
    pq.write_table(catalog(32), tmp_path / "items.parquet")
    pq.write_table(events_for(catalog(32), 12), tmp_path / "events.parquet")
    monkeypatch.setattr(sys, "argv", ["tiger.py", str(tmp_path), "--out", str(tmp_path / "out"), "--epochs", "1"])
    runpy.run_path(str(ROOT / "examples/tiger.py"), run_name="__main__")
    said = capsys.readouterr().out
    by_generate, ours = map(float, re.findall(r"Recall@10 by \w+: (\S+)", said))
    assert by_generate == ours > 0
    assert "The same ten items for 100.0% of the users" in said
