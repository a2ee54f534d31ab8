"""python -m benchmarks SUITE"""

import argparse
import importlib
import logging
from pathlib import Path

from benchmarks.report import report
from silvergrace.errors import InputError
from silvergrace.machine.devices import choose_device

GENERATED = {
    "decoder": "wide beams under exact targeting, beside stock PyTorch without it",
    "ann": "the filtered Int8 search and the Bloom index, beside exact search and Faiss",
    "growth": "the search at 1M, 10M and 80M vectors",
    "training": "one epoch over 1M items and 10M events",
    "system": "publishing from Parquet, loading, and whole requests",
    "requests": "what candidates, excluded campaigns and fields add to the system suite's requests",
    "compression": "the decoder in FP8, INT4 and N:M, and parallel verification: time, bytes and recall",
    "pretrained": "a Qwen and a T5 of random weights under exact targeting, beside `generate` without it",
    "export": "the system suite's model at 1M ads, as a compiled package; even --small takes a minute to compile",
    "http": "the system suite's model behind `silvergrace serve`, under load",
    "live": "the same model with 100,000 upserted ads, and pauses and upserts over HTTP",
    "replicas": "three replicas on PostgreSQL: how soon a pause reaches all, and their rate beside a folder's",
    "experiments": "simulated A/B tests that are read 100 times: false winners, and power beside a fixed test",
}
FRESH_SETS = ["globo", "retail", "beauty", "bids"]
# The options that each suite's `run` takes before the device. The others take `small`.
ARGUMENTS: dict[str, tuple[str, ...]] = {
    "replay": ("model", "requests", "items"),
    "fresh": ("data", "sets", "seeds", "epochs"),
    "soak": ("seconds",),
    "pretrained": ("small", "rows", "ads", "keep"),
    "system": ("small", "keep"),
    "http": ("small", "rows", "keep"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Check the answers, then time them.")
    suites = parser.add_subparsers(dest="suite", required=True)
    for name, summary in GENERATED.items():
        suites.add_parser(name, help=summary).add_argument("--small", action="store_true", help="seconds, on a CPU")
    pretrained = suites.choices["pretrained"]
    pretrained.add_argument("--rows", nargs="+", help="such as qwen_b1 t5_b16_generate; by default all")
    pretrained.add_argument("--ads", type=int, help="fewer than the default, to tune the decoder by its profile")
    suites.choices["http"].add_argument(
        "--rows", nargs="+", help="such as ann hybrid handler_ann, or ann=15000 to start at that rate; by default all"
    )
    for name in ("pretrained", "system", "http"):
        suites.choices[name].add_argument(
            "--keep", type=Path, metavar="DIR", help="keep the published files here, for pretrained or http to reuse"
        )
    replay = suites.add_parser("replay", help="your own model and requests, in each mode on each back end")
    replay.add_argument("model", type=Path)
    replay.add_argument("requests", type=Path)
    replay.add_argument("--items", type=Path, help="the model's catalog: also compare the matchers")
    fresh = suites.add_parser("fresh", help="quality by date and retrieved value on public data, and bids at 10M ads")
    fresh.add_argument("data", type=Path, help="the folder of the data sets")
    fresh.add_argument("--sets", nargs="+", choices=FRESH_SETS, default=FRESH_SETS)
    fresh.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    fresh.add_argument("--epochs", type=int, help="fewer than the default, for a trial on a CPU")
    soak = suites.add_parser("soak", help="a host under mixed load, changes and a kill: right answers and flat memory")
    soak.add_argument("--seconds", type=float, default=600, help="of load (default: 600)")
    for suite in suites.choices.values():
        suite.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
        suite.add_argument("--device", help="by default, the GPU if there is one")
    options = parser.parse_args()

    logging.basicConfig(format="%(relativeCreated)7.0f ms  %(message)s")
    logging.getLogger("silvergrace").setLevel(logging.INFO)
    arguments = [getattr(options, name) for name in ARGUMENTS.get(options.suite, ["small"])]
    try:
        device = choose_device(options.device)
        report(importlib.import_module(f"benchmarks.{options.suite}").run(*arguments, device), device, options.json)
    except (InputError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
