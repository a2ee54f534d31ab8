import pytest
import torch

from benchmarks import pretrained
from benchmarks.report import WrongAnswerError
from silvergrace import InputError

pytest.importorskip("transformers")


@pytest.mark.slow
def test_the_small_suite_gives_its_rows_uses_kept_files_and_times_no_wrong_score(tmp_path, monkeypatch):
    def run(*rows):
        return pretrained.run(True, list(rows), 2000, tmp_path, torch.device("cpu"))

    rows = run()
    timed = "qwen_b1", "qwen_b8", "qwen_long_b1", "qwen_fp8_b8", "t5_b16", "qwen_b1_generate", "t5_b16_generate"
    assert {name for name in rows if name.endswith("_ms")} == {f"{name}_ms" for name in timed}
    assert rows["qwen_fp8_b8_error"] > rows["qwen_b8_error"]
    assert run("qwen_b1_ms").keys() == {"ads", "qwen_b1_ms", "qwen_b1_error"}
    with pytest.raises(InputError, match="no row qwen_b2"):
        run("qwen_b2")
    log_probs = pretrained.log_probs
    monkeypatch.setattr(pretrained, "log_probs", lambda *given: log_probs(*given) - 0.1)
    with pytest.raises(WrongAnswerError, match="scores of transformers"):
        run("qwen_b1")
