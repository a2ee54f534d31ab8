"""A manifest, as people read it."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rich.filesize import decimal
from rich.table import Table

from silvergrace.cli.console import plain_console
from silvergrace.config import Config
from silvergrace.publish.compression.stage import describe_layer
from silvergrace.publish.config_file import config_to_dict

LONGEST_LIST = 12  # longer ones, such as a loss for each epoch, are left to --json


def one_line(path: Path, manifest: Mapping[str, Any]) -> str:
    return (
        f"Published {path}: {manifest['sizes']['items']:,} items, {decimal(path.stat().st_size)}, "
        f"modes {', '.join(manifest['modes'])}, version {manifest['model_version']}"
    )


def print_summary(path: Path, manifest: Mapping[str, Any]) -> None:
    sizes = dict(manifest["sizes"])
    layers = sorted(sizes.pop("bytes").items(), key=lambda layer: -layer[1])
    defaults = dict(_flat(config_to_dict(Config())))
    changed = [(key, value) for key, value in _flat(manifest["config"]) if defaults.get(key) != value]
    training = dict(manifest["training"] or {})
    sids = dict(training.pop("sids", {}))
    levels = sids.pop("levels", [])
    sections = {
        str(path): [
            ("model version", manifest["model_version"]),
            ("catalog as of", manifest["catalog_as_of"]),
            *([("table as of", manifest["table_as_of"])] if "table_as_of" in manifest else []),
            ("modes", ", ".join(manifest["modes"])),
            ("file size", decimal(path.stat().st_size)),
            ("format version", str(manifest["format_version"])),
            ("written by", f"silvergrace {manifest['silvergrace_version']}, torch {manifest['torch_version']}"),
        ],
        "Sizes": list(_flat(sizes)),
        "Layers": [(layer, decimal(size)) for layer, size in layers],
        "Eligibility": list(_flat(manifest["eligibility"])),
        "Your own parts": list(_flat(manifest["own_parts"])),
        "Training": list(_flat(training)),
        "Semantic IDs": [*map(_level, range(1, len(levels) + 1), levels), *_flat(sids)],
        "Compression": list(_compression(manifest["compression"])) if manifest["compression"] else [],
        "Settings that are not the default": changed,
    }
    console = plain_console()
    for title, rows in sections.items():
        if rows:
            table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
            table.add_column(style="dim", min_width=28, overflow="fold")
            table.add_column(overflow="fold")
            for row in rows:
                table.add_row(*row)
            console.print(title, style="bold")
            console.print(table)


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
            yield prefix + key, _spelt(value)


def _spelt(value: Any) -> str:
    if isinstance(value, list):
        if len(value) > LONGEST_LIST or any(isinstance(entry, Mapping) for entry in value):
            return f"{len(value):,} entries (see --json)"
        return "; ".join(map(_spelt, value)) or "none"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
    return str(value)
