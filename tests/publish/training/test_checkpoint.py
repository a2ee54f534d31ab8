import logging

import pyarrow as pa
import pytest
import torch

import silvergrace.publish
from silvergrace.publish.training import checkpoint, loop
from tests.histories import catalog, event_log, fit, topic_walks

WALKS = topic_walks(40, 4, users=120, length=5)


def run(path, walks=WALKS):
    trained = fit(catalog(40), event_log(walks), epochs=2, holdout=True, checkpoint=path)
    return [trained.vectors, trained.sids, *(layer.state_dict() for layer in trained.layers.modules())]


@pytest.fixture
def epochs(monkeypatch):
    """Those that ran. Every epoch is saved, and the one that `stop` names is interrupted."""
    ran, epoch = type("Epochs", (list,), {"stop": None})(), loop._epoch

    def watched(model, backward, optimizer, windows, schedule, number, random):
        if (schedule.name, number) == ran.stop:
            ran.stop = None
            raise KeyboardInterrupt
        ran.append((schedule.name, number))
        return epoch(model, backward, optimizer, windows, schedule, number, random)

    monkeypatch.setattr(checkpoint, "INTERVAL_SECONDS", 0)
    monkeypatch.setattr(loop, "_epoch", watched)
    return ran


@pytest.mark.parametrize("stop", [("Towers", 2), ("Decoder", 1), ("Decoder", 2)])
def test_a_resumed_run_repeats_no_epoch_and_gives_the_same_weights(tmp_path, epochs, stop):
    epochs.stop = stop
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "saved")
    resumed = run(tmp_path / "saved")
    assert epochs == [("Towers", 1), ("Towers", 2), ("Decoder", 1), ("Decoder", 2)]
    torch.testing.assert_close(resumed, run(None), atol=0, rtol=0)


@pytest.mark.parametrize("fault", ["other data", "damaged"])
def test_a_checkpoint_that_does_not_fit_is_not_used(tmp_path, epochs, caplog, fault):
    path = tmp_path / "saved"
    run(path, WALKS[1:] if fault == "other data" else WALKS)
    if fault == "damaged":
        content = bytearray(path.read_bytes())
        content[len(content) // 2 : len(content) // 2 + 512] = b"\xff" * 512
        path.write_bytes(content)
    with caplog.at_level(logging.WARNING, "silvergrace"):
        run(path)
    assert fault in caplog.text
    assert len(epochs) == 8


def test_publish_resumes_beside_its_output_and_then_tidies_up(tmp_path, epochs):
    items = pa.table({"item_id": list("abcd")})
    events = pa.table({"user_id": list("uuvv"), "item_id": list("abcd"), "position": range(4)})
    epochs.stop = "Decoder", 1
    with pytest.raises(KeyboardInterrupt):
        silvergrace.publish.build(items, events=events, epochs=1, out=tmp_path / "model.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt.checkpoint"]
    silvergrace.publish.build(items, events=events, epochs=1, out=tmp_path / "model.pt")
    assert epochs == [("Towers", 1), ("Decoder", 1)]
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


def test_a_refresh_resumes_only_with_the_same_content_and_weights(tmp_path, epochs):
    def build(vectors=([1, 0], [0, 1], [1, 1], [1, -1]), weights=(1, 1, 1, 1), **options):
        items = pa.table({"item_id": list("abcd"), "embedding": list(vectors)})
        events = pa.table({"user_id": list("uuvv"), "item_id": list("abcd"), "position": range(4), "weight": weights})
        silvergrace.publish.build(items, events=events, epochs=1, **options)

    def refresh(**changes):
        epochs.clear()
        epochs.stop = "Decoder", 1
        with pytest.raises(KeyboardInterrupt):
            build(**changes, from_model=tmp_path / "earlier.pt", out=tmp_path / "model.pt")
        return list(epochs)

    build(config={"training": {"weights": "weight"}}, out=tmp_path / "earlier.pt")
    assert (refresh(), refresh()) == ([("Towers", 1)], [])
    assert refresh(weights=(1, 1, 2, 2)) == [("Towers", 1)]
    assert refresh(weights=(1, 1, 2, 2), vectors=([0, 1], [1, 0], [1, 1], [1, -1])) == [("Towers", 1)]
