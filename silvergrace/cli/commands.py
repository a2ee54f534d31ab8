"""The commands and their options. Each imports what it needs when it runs, so that `--help` never waits for torch."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from silvergrace.cli.options import Device, Model, Name, RankedCommand, State
from silvergrace.cli.state import app as state_commands
from silvergrace.version import release

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(state_commands, name="state")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"silvergrace {release()}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Ads and recommendation retrieval as one exported PyTorch module. Start with: silvergrace demo"""


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where the tables, requests and model go.")] = Path("demo"),
    serve: Annotated[bool, Option("--serve", help="Then serve the model over HTTP.")] = False,
    device: Device = None,
) -> None:
    """Generate a small world of ads, publish it and show results."""
    from silvergrace.cli.demo import run_demo

    model = run_demo(out, device)
    if serve:
        from silvergrace.cli.hosting import serve_demo

        serve_demo(model, device)


@app.command(cls=RankedCommand)
def publish(
    *,
    items: Annotated[Path, Option(metavar="FILE", help="The catalog: item_id, content, targeting, attributes.")],
    events: Annotated[Path | None, Option(metavar="FILE", help="user_id, item_id, and timestamp or position.")] = None,
    users: Annotated[Path | None, Option(metavar="FILE", help="user_id and the users' attributes.")] = None,
    config: Annotated[Path | None, Option(metavar="FILE.toml", help="Settings that differ from the defaults.")] = None,
    epochs: Annotated[
        int | None, Option(metavar="N", min=0, help="Cap every training stage at N epochs. With --from, 0 only counts.")
    ] = None,
    holdout: Annotated[
        bool, Option("--holdout", help="Keep each user's last event for testing, and the one before for validation.")
    ] = False,
    from_model: Annotated[
        Path | None,
        Option("--from", metavar="MODEL", help="Start from this model's weights. Without --events, do not train."),
    ] = None,
    fold: Annotated[
        str | None,
        Option(metavar="STATE", help="With --from: apply the edits in this host's state, a folder or a URL."),
    ] = None,
    catalog_as_of: Annotated[
        str | None, Option(metavar="TIME", help="The table has every edit of a host up to this time, in ISO 8601.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Seeds training and clustering.")] = 0,
    out: Annotated[Path, Option(metavar="MODEL", help="The file to write. It is replaced only once it is verified.")],
    shards: Annotated[
        int, Option(metavar="N", min=1, help="Split the items over N files, in the folder that --out then names.")
    ] = 1,
    device: Device = None,
    encoder: Annotated[Path | None, Option(metavar="FILE.pt", help="Your own user encoder, in TorchScript.")] = None,
    ranker: Annotated[Path | None, Option(metavar="FILE.pt", help="Your own ranker, in TorchScript.")] = None,
    decoder: Annotated[
        str | None, Option(metavar="FOLDER", help="Your own T5, Llama or Qwen: its folder, or its name on the hub.")
    ] = None,
) -> None:
    """Turn a catalog and its events into one model file.

    Tables are Parquet (a file or a folder of parts), JSON Lines, or delimited text. Under torchrun, the ranks
    train together.
    """
    from silvergrace.cli.folding import with_edits
    from silvergrace.cli.summary import left_out_lines, one_line
    from silvergrace.publish import build
    from silvergrace.publish.training.torchrun import joined

    with joined(device) as rank_device:
        manifest = build(
            items if fold is None else with_edits(items, fold, from_model),
            out=out,
            events=events,
            users=users,
            config=config,
            epochs=epochs,
            holdout=holdout,
            from_model=from_model,
            seed=seed,
            device=rank_device,
            encoder=encoder,
            ranker=ranker,
            decoder=decoder,
            catalog_as_of=catalog_as_of,
            shards=shards,
        )
    if manifest:  # which only rank 0 has
        print(one_line(out, manifest), *(left_out_lines(manifest) if events else []), sep="\n  ")


@app.command()
def query(
    model: Model,
    requests: Annotated[
        Path | None,
        Argument(
            metavar="REQUESTS", help="One JSON request a line, or with --out a table. By default, standard input."
        ),
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE.parquet", help="Write the responses here, one a row.")] = None,
    state: State = None,
    name: Name = None,
    device: Device = None,
) -> None:
    """Answer requests, as lines of JSON or rows of Parquet.

    A bad request gets an error in its place. The others are answered, and the exit status is then 2.
    """
    if out is None:
        from silvergrace.cli.query import run_query

        run_query(model, requests, device, state, name)
    else:
        from silvergrace.cli.batch import run_batch

        run_batch(model, requests, out, device, state, name)


@app.command()
def dump(
    model: Model,
    *,
    state: State = None,
    name: Name = None,
    out: Annotated[Path, Option(metavar="FILE.parquet", help="The file to write.")],
) -> None:
    """Write the served catalog as a table to read or publish."""
    from silvergrace.cli.dump import run_dump

    run_dump(model, out, state, name)


# An id may begin with a dash, and would be read as a run of short options if there were any.
@app.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
def explain(
    model: Model,
    request: Annotated[Path, Argument(metavar="REQUEST.json", help="One request, or - for standard input.")],
    item_id: Annotated[str, Argument(metavar="ITEM_ID", help="The item to ask about.")],
    device: Device = None,
) -> None:
    """Say why a request returns an item or does not, in JSON."""
    from silvergrace.cli.query import run_explain

    run_explain(model, request, item_id, device)


@app.command()
def inspect(
    model: Model,
    as_json: Annotated[bool, Option("--json", help="Print the whole manifest.")] = False,
) -> None:
    """Describe a model file, or a set of shards."""
    from silvergrace.artifact import read_manifest
    from silvergrace.artifact.shards import describe_set, is_set, read_set
    from silvergrace.cli.summary import print_summary

    manifest = describe_set(read_set(model)) if is_set(model) else read_manifest(model)
    if as_json:
        print(json.dumps(manifest, indent=2))
    else:
        print_summary(model, manifest)


@app.command()
def compare(
    model: Model,
    *,
    events: Annotated[Path, Option(metavar="FILE", help="The whole log, with the events that training was not given.")],
    users: Annotated[Path | None, Option(metavar="FILE", help="The users' attributes, for their requests.")] = None,
    exclude_seen: Annotated[bool, Option("--exclude-seen", help="Exclude each user's earlier items.")] = False,
    validation: Annotated[
        bool, Option("--validation", help="Score the validation event and not the last, to choose settings.")
    ] = False,
    after: Annotated[
        str | None, Option(metavar="TIME", help="Score every event from this time on, and not each user's last.")
    ] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="With --after, score only events before this.")] = None,
    against: Annotated[Path | None, Option(metavar="MODEL", help="Score this model too, on the same events.")] = None,
    fail_below: Annotated[
        float | None, Option(metavar="RATIO", help="Exit with 1 if NDCG@10 is under this share of the other model's.")
    ] = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where report.json and report.html go.")],
    device: Device = None,
) -> None:
    """Replay held-out events in each mode, and say which wins."""
    from silvergrace.cli.summary import print_comparison
    from silvergrace.publish.compare.flow import compare as run

    report = run(
        model,
        events,
        out=out,
        users=users,
        exclude_seen=exclude_seen,
        validation=validation,
        after=after,
        until=until,
        against=against,
        fail_below=fail_below,
        device=device,
    )
    print_comparison(report, out)
    if fail_below is not None and not report["against"]["passed"]:
        raise typer.Exit(1)


@app.command()
def export(
    model: Model,
    *,
    out: Annotated[Path, Option(metavar="MODEL.pt2", help="The package to write.")],
    k: Annotated[int, Option("--k", metavar="N", help="The most results for a request. Fewer is faster.")] = 1024,
    mode: Annotated[
        str, Option("--mode", metavar="MODE", help="hybrid answers every mode; ann or generative, that alone.")
    ] = "hybrid",
    cap: Annotated[bool, Option("--cap", help="Take requests with a cap, which slows all requests.")] = False,
    device: Device = None,
) -> None:
    """Compile a model into a package that needs only torch.

    It runs on the kind of device that compiled it.
    """
    from silvergrace.export.package import export as run

    made = run(model, out, k, mode, cap, device)["export"]
    print(f"Exported {out} for {made['hardware']}: k up to {k:,}, and batches of up to {made['most_requests']}.")


@app.command()
def serve(
    path: Annotated[
        Path, Argument(metavar="MODEL|STORE", help="A model, or a folder of <name>/<version>.pt.", show_default=False)
    ],
    state: Annotated[
        str | None,
        Option(
            metavar="DIR|URL",
            help="Keeps what must outlive a restart: a folder, by default STORE/.state, or a postgresql:// URL that "
            "replicas share.",
        ),
    ] = None,
    max_stale: Annotated[
        float, Option(metavar="SECONDS", help="For how long a replica answers while it cannot reach its database.")
    ] = 30,
    host: Annotated[str, Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="For inference. 0 picks a free port.")] = 8080,
    management_port: Annotated[int, Option(metavar="N", min=0, max=65535, help="For management.")] = 8081,
    metrics_port: Annotated[int, Option(metavar="N", min=0, max=65535, help="For Prometheus.")] = 8082,
    device: Device = None,
) -> None:
    """Answer requests over HTTP.

    It has TorchServe's routes and the Open Inference Protocol. Any address but loopback needs
    SILVERGRACE_INFERENCE_TOKEN and SILVERGRACE_MANAGEMENT_TOKEN.
    """
    from silvergrace.cli.hosting import Settings, run_serve
    from silvergrace.serving.storage.location import parse_location

    location = None if state is None else parse_location(state)
    run_serve(Settings(path, location, host, port, management_port, metrics_port, device, max_stale))
