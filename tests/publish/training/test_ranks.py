"""Two real ranks under torchrun, over loopback."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import torch

from silvergrace import InputError, artifact
from silvergrace.cli import main
from silvergrace.publish.training.torchrun import _local_device, joined
from tests.serving.ranks import free_port
from tests.worlds import catalog, events_for

LAUNCH = "-m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node 2 --master-port"
CONFIG = "encoder = {width = 16, layers = 1}\ndecoder = {width = 16, layers = 1}\n"


@contextmanager
def torchrun(*arguments, folder):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, *LAUNCH.split(), str(free_port()), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()  # which torchrun passes on


def finished(*arguments, folder):
    with torchrun(*arguments, folder=folder) as process:
        out, err = process.communicate(timeout=300)
    return process.returncode, out, err


@pytest.fixture
def publish(tmp_path):
    """The command's arguments, for the folder `tmp_path`."""
    pq.write_table(catalog(40), tmp_path / "items.parquet")
    pq.write_table(events_for(catalog(40)), tmp_path / "events.parquet")
    (tmp_path / "config.toml").write_text(CONFIG + "training = {epochs = 100000}")
    (tmp_path / "model.pt").write_text("earlier")
    tables = "--items items.parquet --events events.parquet"
    return f"publish {tables} --config config.toml --device cpu --out model.pt".split()


@pytest.mark.parametrize(("here", "interface"), [("2", "lo"), ("1", None)])
def test_ranks_on_one_machine_keep_to_loopback(monkeypatch, here, interface):
    monkeypatch.setattr(os, "environ", {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": here})
    with pytest.raises(ValueError, match="RANK expected"), joined("cpu"):  # before it opens any socket
        pass
    assert os.environ.get("GLOO_SOCKET_IFNAME") == interface


@pytest.mark.slow
def test_two_ranks_train_as_one_does_and_only_rank_0_speaks(publish, tmp_path):
    status, out, err = finished("-m", "tests.publish.training.two_ranks", *publish, "--epochs", 1, folder=tmp_path)
    assert status == 0, err
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first["gradients"], first["alone"], atol=2e-5, rtol=1e-3)
    for name in ("gradients", "weights"):
        torch.testing.assert_close(second[name], first[name], atol=0, rtol=0)

    weights, epochs = first["resumed"]
    assert (
        epochs == second["resumed"][1] == [("Towers", 1), ("Towers", 2), ("Towers", 2), ("Decoder", 1), ("Decoder", 2)]
    )
    torch.testing.assert_close(weights, first["unbroken"], atol=0, rtol=0)

    one, two = second["alone"], first["report"]
    assert two["epochs"] != one["epochs"]
    assert two["epochs"][-1]["validation_recall@10"] > 0.4  # chance is 0.05
    assert two["epochs"][-1] == pytest.approx(one["epochs"][-1], rel=0.05)
    assert two["decoder"]["epochs"][-1] == pytest.approx(one["decoder"]["epochs"][-1], rel=0.05)

    assert first["refusal"].startswith("rank 1 has other tables")
    assert out.count("Published") == err.count("with 2 ranks") == err.count("Towers, epoch 1") == 1
    assert artifact.check(tmp_path / "model.pt")["model_version"] in out


@pytest.mark.slow
def test_a_mistake_that_only_rank_1_meets_is_said_once(publish, tmp_path):
    script = Path(sys.executable).with_name("silvergrace")
    elsewhere = 'if [ "$RANK" = 1 ]; then mkdir empty; cd empty; fi; exec "$@"'
    status, out, err = finished("--no-python", "sh", "-c", elsewhere, "sh", script, *publish, folder=tmp_path)
    (said,) = re.findall(r"^error: .*", err, re.MULTILINE)
    assert re.match(r"error: rank 1: .*config\.toml", said)
    assert (status, out) == (1, "")  # torchrun's own status, whatever a rank's
    assert re.findall(r"exitcode +: (-?\d+)", err) == ["2"]
    assert (tmp_path / "model.pt").read_text() == "earlier"


@pytest.mark.slow
def test_a_rank_that_dies_ends_the_run(publish, tmp_path):
    with torchrun("-m", "silvergrace", *publish, folder=tmp_path) as process:
        assert any("Towers, epoch 2" in line for line in process.stderr)
        ranks = {child.environ()["RANK"]: child for child in psutil.Process(process.pid).children()}
        ranks["1"].kill()
        out, _ = process.communicate(timeout=120)
    assert (process.returncode, out) == (1, "")
    assert not ranks["0"].is_running()
    assert (tmp_path / "model.pt").read_text() == "earlier"


def test_a_bad_option_is_said_by_one_rank(monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "run")
    for rank, status in (("0", 2), ("1", 0)):
        monkeypatch.setenv("LOCAL_RANK", rank)
        with pytest.raises(SystemExit, match=str(status)):
            main(["publish", "--itmes"])
    assert capsys.readouterr().err.count("--itmes") == 1


def test_each_rank_takes_its_own_gpu(monkeypatch):
    chosen = []
    for name, stand_in in {"device_count": lambda: 2, "current_device": lambda: 0, "set_device": chosen.append}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    assert (_local_device("cuda", 1), chosen) == (torch.device("cuda", 1), [1])
    for name, local_rank, message in (("cuda", 2, "--nproc-per-node 2"), ("cuda:1", 1, "Give --device cuda")):
        with pytest.raises(InputError, match=message):
            _local_device(name, local_rank)
