"""What the commands print for people: summaries of a manifest and of a comparison."""

import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from silvergrace.artifact.shards import shard_path
from silvergrace.config import Config
from silvergrace.publish.compression.stage import describe_layer
from silvergrace.publish.config_file import config_to_dict
from silvergrace.text.times import moment

LONGEST_LIST = 12  # longer ones, such as a loss for each epoch, are left to --json
_TIMES = ("log.latest", "log.until")  # of the training's report, in Unix seconds
PIPED_WIDTH = 120
COMPARED = ("recall@10", "ndcg@10", "recall@100")
Sections = dict[str, list[tuple[str, str]]]


def plain_console() -> Console:
    """Standard output, with text as it is: a title such as `[red] :gift:` is neither markup nor an emoji."""
    width = None if sys.stdout.isatty() else PIPED_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def print_comparison(report: Mapping[str, Any], out: Path) -> None:
    table = Table("arm", *(Column(name, justify="right") for name in COMPARED), box=None, pad_edge=False)
    for arm, figures in report["arms"].items():
        table.add_row(arm, *(f"{figures[name]:.4f}" for name in COMPARED))
    console, protocol = plain_console(), report["protocol"]
    console.print(table, "")
    for answer in report["verdict"]:
        console.print(answer["question"], answer["answer"])
    if report["decoder"]:
        console.print(report["decoder"]["summary"])
    if other := report["against"]:
        share = "0 in" if other["ratio"] is None else f"{other['ratio']:.3f} times that of"
        outcome = {None: "", True: " That passes --fail-below.", False: " That fails --fail-below."}[other["passed"]]
        console.print(f"{protocol['deciding_metric']} is {share} {other['file']}.{outcome}")
    console.print(
        f"\nScored the {protocol['scored']} events of {protocol['users']:,} users. See {out / 'report.html'}."
    )


def one_line(path: Path, manifest: Mapping[str, Any]) -> str:
    """The line that announces a published file or set."""
    files = _files(path, manifest)
    items = sum(one["sizes"]["items"] for one in files.values())
    return (
        f"Published {path}: {items:,} items{f' in {len(files)} shards' if len(files) > 1 else ''}, {_size(*files)}, "
        f"modes {', '.join(next(iter(files.values()))['modes'])}, version {manifest['model_version']}"
    )


def left_out_lines(manifest: Mapping[str, Any]) -> list[str]:
    """What training left out of the events and of the users' attributes, and why."""
    training = manifest.get("shards", [manifest])[0]["training"] or {}
    return [f"{name}: {said}" for name, said in _left_out(training)]


def _left_out(training: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    cleaning = training.get("cleaning", {})
    for kind, found in cleaning.get("left_out", {}).items():
        yield kind.replace("_", " "), f"{found['rows']:,} of {cleaning['rows']:,} rows left out. {found['why']}"
    for name, said in training.get("user_attributes", {}).items():
        yield f"user attribute {name}", said


def print_summary(path: Path, manifest: Mapping[str, Any]) -> None:
    console = plain_console()
    for title, rows in (_of_set if "shards" in manifest else _of_file)(path, manifest).items():
        if rows:
            table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
            table.add_column(style="dim", min_width=28, overflow="fold")
            table.add_column(overflow="fold")
            for row in rows:
                table.add_row(*row)
            console.print(title, style="bold")
            console.print(table)


def _files(path: Path, manifest: Mapping[str, Any]) -> dict[Path, Mapping[str, Any]]:
    if "shards" not in manifest:
        return {path: manifest}
    return {shard_path(path, index): one for index, one in enumerate(manifest["shards"])}


def _size(*paths: Path) -> str:
    return decimal(sum(path.stat().st_size for path in paths))


def _of_set(path: Path, manifest: Mapping[str, Any]) -> Sections:
    files, first = _files(path, manifest), shard_path(path, 0)
    shared = _of_file(first, files[first])
    of_set = {"model version": manifest["model_version"], "file size": _size(*files)}
    head = [(name, of_set.get(name, value)) for name, value in shared.pop(str(first)) if name != "shard"]
    head.insert(1, ("items", f"{sum(one['sizes']['items'] for one in files.values()):,}"))
    shards = [
        (file.name, f"{one['sizes']['items']:,} items, {_size(file)}, version {one['model_version']}")
        for file, one in files.items()
    ]
    for title in ("Sizes", "Layers", "Eligibility"):  # each shard has its own
        del shared[title]
    return {str(path): head, "Shards": shards, **shared}


def _of_file(path: Path, manifest: Mapping[str, Any]) -> Sections:
    shard = manifest.get("shard")
    sizes = dict(manifest["sizes"])
    layers = sorted(sizes.pop("bytes").items(), key=lambda layer: -layer[1])
    defaults = dict(_flat(config_to_dict(Config())))
    changed = [(key, value) for key, value in _flat(manifest["config"]) if defaults.get(key) != value]
    training = dict(manifest["training"] or {})
    sids = dict(training.pop("sids", {}))
    levels = sids.pop("levels", [])
    left_out = list(_left_out({key: training.pop(key, {}) for key in ("cleaning", "user_attributes")}))
    return {
        str(path): [
            ("model version", manifest["model_version"]),
            *([("shard", "index {index} of {count}, in the set {model_version}".format(**shard))] if shard else []),
            ("catalog as of", manifest["catalog_as_of"]),
            *([("table as of", manifest["table_as_of"])] if "table_as_of" in manifest else []),
            ("modes", ", ".join(manifest["modes"])),
            ("file size", _size(path)),
            ("format version", str(manifest["format_version"])),
            ("written by", f"silvergrace {manifest['silvergrace_version']}, torch {manifest['torch_version']}"),
        ],
        "Sizes": list(_flat(sizes)),
        "Layers": [(layer, decimal(size)) for layer, size in layers],
        "Eligibility": list(_flat(manifest["eligibility"])),
        "Your own parts": list(_flat(manifest["own_parts"])),
        "Training": list(_flat(training)),
        "Left out of training": left_out,
        "Semantic IDs": [*map(_level, range(1, len(levels) + 1), levels), *_flat(sids)],
        "Compression": list(_compression(manifest["compression"])) if manifest["compression"] else [],
        "Settings that are not the default": changed,
    }


def _level(number: int, level: Mapping[str, Any]) -> tuple[str, str]:
    return f"level {number}", (
        f"{level['used']:,} of {level['codes']:,} codes used, entropy {level['entropy_bits']:.2f} of "
        f"{math.log2(level['codes']):.2f} bits, {level['prefixes']:,} prefixes, {level['collisions']:,} collisions"
    )


def _compression(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield from _flat({key: value for key, value in report.items() if key != "layers"})
    if report["recall@10"] is None:
        yield "recall@10", "not measured: too few users validate"
    yield from ((path, describe_layer(layer)) for path, layer in report["layers"].items())


def _flat(report: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in report.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, str(moment(value)) if prefix + key in _TIMES else _formatted(value)


def _formatted(value: Any) -> str:
    if isinstance(value, list):
        if len(value) > LONGEST_LIST or any(isinstance(entry, Mapping) for entry in value):
            return f"{len(value):,} entries (see --json)"
        return "; ".join(map(_formatted, value)) or "none"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
    return str(value)
