"""The wide decoder in each format: its bytes, and its time at wide and at narrow beams."""

import logging

import numpy as np
import torch

from benchmarks.batches import device_ms
from benchmarks.compression.setting import Setting, decoding_ms
from benchmarks.decoder import parts_ms
from benchmarks.decoder.inputs import forced_scores, generator_of, inputs_of
from benchmarks.decoder.shapes import Shape
from benchmarks.report import Rows, require
from silvergrace.config import CompressionConfig
from silvergrace.layers.generative.packed_decoder import PackedDecoder
from silvergrace.publish.compression.calibration import Calibration
from silvergrace.publish.compression.formats import choose_formats
from silvergrace.publish.compression.packing import GEMV_ROWS, pack
from silvergrace.publish.compression.stage import resident_bytes
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.runtime.executor import Executor

COMPRESSIONS = {
    "uncompressed": CompressionConfig(),
    "fp8": CompressionConfig("fp8"),
    "plain_2_4": CompressionConfig("plain", "2:4"),
    "int4": CompressionConfig("int4"),
    "int4_2_4": CompressionConfig("int4", "2:4"),
    "int4_adaptive": CompressionConfig("int4", "adaptive"),
    "control": CompressionConfig(),  # the first again, which shows the drift
}

log = logging.getLogger("silvergrace")


def time_decoders(shape: Shape, turns: int, device: torch.device) -> Rows:
    setting = Setting(shape, "abc", device)
    rows: Rows = {}
    states, sids = setting.states[:16].float(), setting.ads.sids[: 16 * 8].view(16, 8, -1)
    calibration = Calibration(states, sids.new_full([16], shape.states), states[:, -1], sids)
    wide, lone = setting.batches(setting.requests, shape.batch), setting.batches(setting.requests, 1)

    def packed(compression: CompressionConfig) -> PackedDecoder:
        if not compression.compresses:
            return pack(setting.decoder, {})
        return pack(*choose_formats(setting.decoder, calibration, compression))

    for name, compression in COMPRESSIONS.items():
        decoder = packed(compression)
        executor = setting.serving(decoder, shape.beams)
        _check(setting, executor, wide[0], name)
        figures: Rows = {"wide_ms": device_ms(executor, wide, turns)}
        figures["wide_bytes"] = resident_bytes(generator_of(executor).decoder)
        if compression.weights in ("fp8", "int4"):
            require(figures["wide_bytes"] < rows["uncompressed_wide_bytes"], f"{name} makes the decoder smaller")
        figures["table_bytes"] = generator_of(executor).decoder.table.nbytes
        for beam in (1, GEMV_ROWS):
            figures[f"beam_{beam}_ms"] = decoding_ms(setting.serving(decoder, (beam,)), lone, turns)
        log.info("%s: %s", name, figures)
        rows |= {f"{name}_{row}": value for row, value in figures.items()}
    # Last, as graphs may launch more slowly once the profiler has run.
    parts = parts_ms(setting.serving(packed(COMPRESSIONS["fp8"]), shape.beams), wide)
    rows |= {f"fp8_{row}": value for row, value in parts.items()}
    weights_x = rows["uncompressed_wide_bytes"] / rows["int4_wide_bytes"]
    return rows | {"wide_ms": rows["fp8_wide_ms"], "weights_x": weights_x}


def _check(setting: Setting, executor: Executor, batch: list[PackedRequest], name: str) -> None:
    hits = executor.run(batch)
    b = int(np.argmax([len(one.rows) for one in hits]))
    require(setting.ads.eligible(setting.requests[b], hits[b].rows).all(), f"every ad that {name} returns is eligible")
    with executor.running():
        inputs = inputs_of(executor, batch)
        forced = forced_scores(executor, inputs, b, setting.ads.sids[torch.from_numpy(hits[b].rows)])
        counts = inputs.bitmap.totals[:, -1].clamp(max=batch[0].k).tolist()
    require([len(set(one.rows)) for one in hits] == counts, "every request gets min(k, eligible) ads")
    gap = np.abs(forced - hits[b].scores).max()
    most = 0.4 if "fp8" in name else 0.1  # float32 does not round the inputs to FP8's 4 bits
    require(gap < most, f"its scores are those of its weights in float32 (at most {gap:.3f} apart)")
