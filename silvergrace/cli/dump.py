"""`silvergrace dump`: the catalog as it is served, in a Parquet file that can be published."""

from pathlib import Path

from silvergrace.artifact.shards import is_set, read_set, shard_path
from silvergrace.cli.following import loaded
from silvergrace.cli.parquet_file import check_out, write_parquet
from silvergrace.errors import InputError
from silvergrace.live.dump import Dump
from silvergrace.live.item_pages import STATUSES, WITHHELD
from silvergrace.machine.progress import stage, track


def run_dump(model: Path, out: Path, state: str | None, name: str | None) -> None:
    check_out(out, [model, Path(state) if state else None])
    files = [shard_path(model, index) for index in range(len(read_set(model)))] if is_set(model) else [model]
    shards = []
    with stage("load", "Loading the model"):
        for file in files:
            with loaded(file, "cpu", state, name) as engine:
                shards.append(engine)
            if (follower := getattr(engine, "follower", None)) is not None and follower.lost:
                raise InputError(follower.lost)
    with stage("dump", "Writing the catalog"):
        dump = Dump(shards)
        write_parquet(out, track(dump, "Writing the catalog", len(dump)))
    written, left = (
        ", ".join(f"{dump.counts[status]:,} {status}" for status in statuses if dump.counts[status])
        for statuses in (STATUSES[:WITHHELD], STATUSES[WITHHELD:])
    )
    print(f"Wrote {out}: {written or 'no items'}." + (f" Left out: {left}." if left else ""))
