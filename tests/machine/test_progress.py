import logging

import pytest

from silvergrace.artifact import archive, reader
from tests.released.models import artifact_path


@pytest.mark.parametrize(("terminal", "host", "shown"), [("1", False, True), ("0", False, False), ("1", True, False)])
def test_a_large_file_is_loaded_under_a_bar_only_on_a_terminal_and_not_by_a_host(
    monkeypatch, capsys, terminal, host, shown
):
    for module in (archive, reader):
        monkeypatch.setattr(module, "SLOW_BYTES", 0)
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(logging.getLogger("silvergrace.serving"), "handlers", [logging.NullHandler()] * host)
    reader.read(artifact_path(1))
    said = capsys.readouterr().err
    assert ("Checking the file" in said and "Loading the file" in said) if shown else said == ""
