import gzip
import io
import json
import subprocess
import sys
import threading
import tracemalloc

import pytest

from silvergrace import InputError
from silvergrace.cli import lines
from silvergrace.cli.query import BATCH
from tests.savings import SAVINGS

PLAIN = '{"vector": [1, 0], "user": {"age": 30, "city": "Köln"}}'


@pytest.fixture
def query(run, model_file, tmp_path):
    def query(content):
        path = tmp_path / "requests.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        status, printed, message = run("query", model_file, path, "--device", "cpu")
        return status, [json.loads(line) for line in printed.splitlines()], message

    return query


def test_a_response(query):
    status, (reply,), _ = query('{"vector": [1, 0], "user": {"age": 30}, "filter": "price = 19.9"}')
    assert status == 0
    assert list(reply) == ["ids", "scores", "sources", "mode", "model_version"]
    assert (reply["ids"], reply["sources"], reply["mode"]) == (["007"], ["ann"], "ann")
    assert reply["scores"] == pytest.approx([3], rel=0.01)


def test_bad_lines_are_answered_in_place(query):
    bad = ['{"vector": [1, 0], "filter": "price <"}', '{"vector": [NaN, 0]}', "{", "[]", '{"k": 1, "k": 2}', "[" * 9999]
    status, replies, message = query("\n".join([PLAIN, "", *bad, PLAIN]))
    assert status == 2
    assert replies[0]["ids"] == replies[-1]["ids"] == ["007", "NA"]
    for number, reply in enumerate(replies[1:-1], 3):
        assert list(reply) == ["error"]
        assert f"requests.jsonl, line {number}" in reply["error"]
    assert "filter: character 8" in replies[1]["error"]
    assert "6 of 8 requests" in message


def test_order_holds_across_reads_and_batches(query, monkeypatch):
    monkeypatch.setattr(lines, "READ_BYTES", 3001)
    scales = range(1, 3 * BATCH)
    status, replies, _ = query("".join(f'{{"vector": [{scale}, 0], "k": 1}}\r\n' for scale in scales))
    assert status == 0
    assert [round(reply["scores"][0] / 3) for reply in replies] == list(scales)


@pytest.mark.parametrize("saving", SAVINGS)
def test_savings(query, saving):
    line = '{"vector": [1, 0], "user": {"age": 30}, "filter": "`[/bold]` = \'x\' OR price = \'é\'", "exclude": [7.0]}\n'
    status, replies, _ = query(SAVINGS[saving](line * 2 + '{"Köln": 1}\n'))
    assert (status, [reply["ids"] for reply in replies[:2]]) == (2, [["007"]] * 2)
    assert "unknown field 'Köln'" in replies[2]["error"]


def test_a_long_line_is_refused_in_place(query):
    status, replies, _ = query(f"{PLAIN}\n{' ' * 10**7}{PLAIN}\n{PLAIN}")
    assert (status, replies[0]["ids"], replies[2]["ids"]) == (2, ["007", "NA"], ["007", "NA"])
    assert "line 2: this is longer than the limit of 8 MB" in replies[1]["error"]


def test_an_endless_line_is_refused_in_little_memory():
    class Endless(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            buffer[:] = b"x" * len(buffer)
            return len(buffer)

    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="a pipe, line 1: this is longer than the limit"):
            list(lines.available_lines(io.BufferedReader(Endless()), "a pipe"))
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_a_file_that_was_cut_short(query):
    status, _, message = query(gzip.compress(PLAIN.encode())[:-9])
    assert status == 2
    assert "requests.jsonl: this file is damaged or cut short" in message


def test_a_model_given_as_the_requests_is_refused_once(query, model_file):
    status, replies, message = query(model_file.read_bytes())
    assert (status, replies) == (2, [])
    assert "requests.jsonl: this is a Parquet or zip file" in message


def test_a_pipe_gets_each_answer_before_its_next_request(model_file):
    command = [sys.executable, "-m", "silvergrace", "query", model_file, "--device", "cpu"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, encoding="utf-8", **pipes) as process:
        watchdog = threading.Timer(120, process.kill)  # turns a stall into a failure
        watchdog.start()
        try:
            for line, key in [(PLAIN, "ids"), ('{"k": 0}', "error"), (PLAIN, "ids")]:
                print(line, file=process.stdin, flush=True)
                assert key in json.loads(process.stdout.readline())
            _, message = process.communicate()
        finally:
            watchdog.cancel()
    assert process.returncode == 2
    assert message.startswith("error: 1 of 3 requests")
    assert "standard input, line 2, field k" in message
