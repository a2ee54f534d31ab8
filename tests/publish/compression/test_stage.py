import copy
import json
from dataclasses import replace

import pyarrow as pa
import pytest
import torch

import silvergrace
from silvergrace.cli.summary import print_summary
from silvergrace.config import CompressionConfig
from silvergrace.layers.generative.decoder import Decoder
from silvergrace.publish import build
from silvergrace.publish.compression import stage
from silvergrace.publish.compression.calibration import Calibration
from silvergrace.publish.compression.formats import choose_formats
from silvergrace.publish.compression.packing import build_beam_decoder
from silvergrace.publish.compression.recall import best_items
from silvergrace.publish.compression.unpacking import unpack
from silvergrace.publish.training import loop
from silvergrace.publish.training.teacher_forcing import sequence_log_probs
from tests.histories import CPU, SMALL, catalog, event_log, fit, topic_texts, topic_walks

TEXTS, WALKS = topic_texts(200, 10), topic_walks(200, 10, users=400, length=8)
ITEMS = pa.table({"item_id": range(200), "text": TEXTS})
EVENTS = pa.table({"user_id": [row // 8 for row in range(960)], "item_id": WALKS[:120].ravel(), "position": range(960)})
TINY = {
    "encoder": {"width": 16, "layers": 1, "heads": 1},
    "decoder": {"width": 16, "layers": 1, "heads": 1, "feed_forward": 16},
}


@pytest.fixture(scope="module")
def trained(device):
    return fit(catalog(200, TEXTS), event_log(WALKS), epochs=3, holdout=True, device=device)


def compress(trained, device, *settings):
    config = replace(SMALL, compression=CompressionConfig(*settings))
    return stage.compress(trained, config, loop.RunOptions(None, True, 0, device))


def test_validation_finds_what_scoring_every_sid_finds(trained):
    towers, data = trained.layers, trained.distillation
    requests = data.validation[:20]
    sids = torch.stack([torch.arange(200) % 10, torch.arange(200) // 10 % 2, torch.arange(200) // 20], 1)
    (found,) = best_items([build_beam_decoder(towers.decoder, "float32")], data._replace(sids=sids), requests, 8)
    (states, last, _), history = data.teacher.encode(requests.histories)
    scores = sequence_log_probs(towers.decoder, states, torch.full([20], 7), last, sids.expand(20, -1, -1))
    for row, target in enumerate(requests.targets):
        scores[row, history[row][history[row] != target]] = -torch.inf
    assert found.tolist() == scores.topk(10).indices.tolist()


def test_recovery_mends_pruning_and_changes_nothing_else(trained, device):
    kept, state = copy.deepcopy([layer.state_dict() for layer in trained.layers.modules()]), torch.get_rng_state()
    (raw, harmed), (recovered, mended) = (compress(trained, device, "plain", "adaptive", n, 1) for n in (0, 1))
    assert harmed["agreement@10"] < mended["agreement@10"] < 1
    assert mended["layers"]["blocks.0.up"]["sparse_rows"] == 4096
    first, second = (unpack(one.layers.decoder).blocks[0].up.weight for one in (raw, recovered))
    assert not torch.equal(first, second)
    assert not second[first == 0].any()
    peaks = [compress(trained, device, "fp8", "none", n, 1)[1]["layers"]["blocks.0.down"]["input_peak"] for n in (0, 1)]
    assert peaks[0] != peaks[1]
    torch.testing.assert_close([layer.state_dict() for layer in trained.layers.modules()], kept, atol=0, rtol=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("count", "histories"), [(1, [[0]]), (5, [[0], [1], [4]]), (30, [[0, 1, 2, 3] * 9])])
def test_a_log_too_small_to_validate_gives_agreement_and_a_warning(count, histories, caplog):
    _, report = compress(fit(catalog(count), event_log(histories), epochs=1), CPU, "int4", "adaptive", 1)
    json.dumps(report, allow_nan=False)
    assert report["recall@10"] is None
    assert report["agreement@10"] > 0
    assert "Too few users validate to measure recall" in caplog.text


def test_compression_needs_events(tmp_path):
    with pytest.raises(silvergrace.InputError, match="no decoder to compress"):
        build(ITEMS, out=tmp_path / "model.pt", config={"compression": {"weights": "int4"}})


def test_a_refused_publish_goes_on_from_its_checkpoint_and_from_keeps_the_decoder(tmp_path, monkeypatch, capsys):
    def publish(**compression):
        config = TINY | {"compression": compression}
        return build(ITEMS, events=EVENTS, epochs=1, holdout=True, out=out, config=config, device="cpu")

    def refuse(*arguments):
        raise silvergrace.InputError("refused")

    out, ran, epoch = tmp_path / "model.pt", [], loop._epoch
    monkeypatch.setattr(loop, "_epoch", lambda *arguments: ran.append(arguments[4].name) or epoch(*arguments))
    with monkeypatch.context() as patch:
        patch.setattr(stage, "check_recall_loss", refuse)
        with pytest.raises(silvergrace.InputError, match="refused"):
            publish(weights="int4", recovery_epochs=0)
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt.checkpoint"]
    with pytest.raises(silvergrace.InputError, match="FP8 products are dense"):
        publish(weights="fp8", sparsity="2:4")
    with pytest.raises(silvergrace.InputError, match="only INT4 weights gain"):
        publish(sparsity="adaptive")
    manifest = publish(weights="int4", sparsity="2:4", max_recall_loss=1)
    assert manifest["compression"]["layers"]["blocks.0.up"]["gemv_rows"] == 4
    assert ran == ["Towers", "Decoder", "Recovery"]
    assert manifest["compression"]["bytes"]["after"] < manifest["compression"]["bytes"]["before"]
    print_summary(out, manifest)
    assert "int4 in groups of 32, 2 of 4 kept" in capsys.readouterr().out

    for other in ({"weights": "plain"}, {"weights": "int4", "sparsity": "adaptive"}):
        with pytest.raises(silvergrace.InputError, match="--from keeps the earlier model's decoder"):
            build(ITEMS, from_model=out, out=tmp_path / "again.pt", config={"compression": other})
    again = build(ITEMS, from_model=out, out=tmp_path / "again.pt", config={"compression": {}}, device="cpu")
    for key in ("model_version", "compression", "config"):
        assert again[key] == manifest[key]


@pytest.mark.parametrize(
    ("settings", "warns"), [(CompressionConfig("plain", "2:4"), True), (CompressionConfig("fp8"), False)]
)
def test_widths_that_the_tensor_cores_cannot_take_get_a_warning(settings, warns, caplog):
    decoder, states = Decoder([4, 4], 48, 16, 1, 1, 16), torch.randn(2, 3, 16)
    calibration = Calibration(states, torch.full([2], 3), states[:, -1], torch.zeros(2, 1, 2, dtype=torch.int64))
    stage._warn_of_odd_widths(choose_formats(decoder, calibration, settings))
    assert ("multiples of 32" in caplog.text) == bool(caplog.text) == warns
