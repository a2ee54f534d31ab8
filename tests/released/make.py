"""Writes the files of the present formats, and records their answers: `python -m tests.released.make`.

It leaves a file that exists, as those of a released format are never made again. Before that, delete one to remake it.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa

import silvergrace
from benchmarks.postgres import Postgres, programs
from silvergrace.artifact.archive import FORMAT_VERSION
from silvergrace.cli.folding import with_edits
from silvergrace.serving.storage.sqlite.schema import SCHEMA_VERSION
from tests.released.models import (
    AS_OF,
    AUCTION_REQUESTS,
    KINDS,
    NOON,
    OWN_SID,
    REQUESTS,
    UPSERT,
    artifact_path,
    files_of,
    items,
    record_of,
    state_path,
)
from tests.serving.hosts import serving, wait_until

STOPPED, RUNNING = "/experiments/ads/stopped", "/experiments/ads/running"
ARMS = [{"name": "old", "weight": 1}, {"name": "né", "weight": 1, "mode": "ann"}]
USERS = [{"user_id": f"u{user}", "k": 1, "time": NOON} for user in range(120)]
# The edited items whose status does not depend on the clock.
TIMELESS = ["007", "sku-2", "sku-5", "sku-7", "sku-10", "sku-13", "sku-20", "sku-25"]
EVERYTHING = {"k": 100, "mode": "ann", "time": NOON, "user": {"country": "US", "age": 31, "tier": "gold"}}


def write(path, entries):
    record_of(path).write_text("[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n")


def make_artifact(path, kind):
    arguments = KINDS[kind]()
    silvergrace.publish.build(out=path, device="cpu", catalog_as_of=AS_OF, **arguments)
    entries, upsert = [], UPSERT | ({"sid": OWN_SID} if "decoder" in arguments else {})
    for file in files_of(path):
        model = silvergrace.load(file, "cpu")
        usual = {"k": 4, "time": NOON} | ({} if model.manifest["training"] else {"vector": UPSERT["embedding"]})
        asked = AUCTION_REQUESTS if kind == "auction" else REQUESTS
        requests = [usual | {"mode": mode} | request for request in asked for mode in model.manifest["modes"]]
        if model.manifest["compression"]:  # only its own scores show the decoder's weights
            requests += [request | {"rank": False} for request in requests if request["mode"] == "generative"]
        entries += [answered(model, file, request) for request in requests]
        model.upsert([upsert])
        entries += [answered(model, file, request | {"filter": "price < 2"}, upsert=upsert) for request in requests[:3]]
    write(path, entries)


def answered(model, file, request, **more):
    return {"file": file.name, **more, "request": request, "response": model.retrieve([request])[0].to_dict()}


def managed(host, method, path, body=None):
    reply = host.manage(method, path, body=body)
    assert reply.status == 200, reply.body
    return reply.json


def change_the_catalog(host, store):
    """Makes every kind of edit and pause. Some are then folded into version 2, whose table settles one cell."""

    def change(action, **body):
        managed(host, "POST", f"/catalog/ads/{action}", body)

    managed(host, "POST", "/models?url=ads/3.pt")
    managed(host, "PUT", "/models/ads/1/set-default")
    flight = {"start": NOON - 60, "end": NOON + 60, "targeting": "tier = 'gold'"}
    rows = [
        UPSERT | flight | {"item_id": "café", "sid": [1, 0, 1], "tags": ["a", 7], "offer": True, "note": None},
        UPSERT | {"item_id": "sku-5", "campaign_id": 7},
        UPSERT | {"item_id": "007", "advertiser_id": "acme"},
        UPSERT | {"item_id": "over", "end": NOON},
    ]
    change("upsert", items=rows)
    change("upsert", items=[{"item_id": "sku-20", "targeting": "tier = 'lead'"}, {"item_id": "sku-7", "brand": "b9"}])
    change("upsert", items=[{"item_id": "sku-7", "price": 90.25}, {"item_id": "sku-2", "price": 91}])
    change("delete", item_ids=["sku-10"])

    table = [row | {"brand": "b9"} if row["item_id"] == "sku-7" else row for row in items().to_pylist()]
    edited = with_edits(pa.Table.from_pylist(table), store / ".state", earlier := store / "ads/1.pt")
    silvergrace.publish.build(edited, from_model=earlier, out=store / "ads/2.pt", device="cpu")
    managed(host, "PUT", "/models/ads/2/set-default")

    change("upsert", items=[{"item_id": "sku-2", "price": 92.5}, {"item_id": "sku-13", "price": None}])
    change("delete", item_ids=["sku-25"])
    change("pause", item_ids=["sku-15", "sku-30"], campaign_ids=[7], advertiser_ids=["acme"])
    change("resume", item_ids=["sku-30"])


def run_experiments(host):
    """Leaves a stopped experiment, and a running one that has every field set. Returns the outcomes."""
    managed(host, "PUT", STOPPED, {"arms": [ARMS[0], ARMS[1] | {"version": "3"}], "salt": "pepper"})
    host.infer(USERS[:5])
    wait_until(lambda: any(arm["users"] for arm in managed(host, "GET", STOPPED)["analysis"]["arms"]))
    managed(host, "POST", f"{STOPPED}/stop")
    metrics = {"ratios": {"per_view": ["spend", "views"]}, "caps": {"spend": 0.8}, "primary": "per_view"}
    for weight, users in ((1, USERS[:90]), (1.5, USERS[90:])):
        managed(host, "PUT", RUNNING, {"arms": [ARMS[0], ARMS[1] | {"weight": weight}], **metrics})
        host.infer([*users, users[0] | {"filter": "price <"}])
    outcomes = [{"user_id": f"u{user}", "metric": "spend", "value": user % 7, "id": 1} for user in range(0, 130, 2)]
    outcomes += [{"user_id": f"u{user}", "metric": "views", "value": 1 + user % 3} for user in range(120)]
    outcomes.append({"user_id": "u1", "metric": "views", "value": 100, "time": NOON})  # from before the exposure
    managed(host, "POST", f"{RUNNING}/outcomes", {"outcomes": outcomes})
    return outcomes


def record_answers(host, outcomes):
    """The reports come first in the record, and count its requests, which a replay would count again."""
    filters = ["tags = 7 AND offer = true AND note IS NULL", "price > 90.5 OR price IS NULL OR brand = 'b9'"]
    requests = [EVERYTHING, *(EVERYTHING | {"filter": text} for text in filters), *USERS[:8]]
    answers = [{"request": request, "response": host.predict(request).json} for request in requests]

    def logged():
        return sum(arm["requests"] for arm in managed(host, "GET", RUNNING)["analysis"]["arms"])

    wait_until(lambda: logged() == len(USERS) + 2 + 8)
    routes = ["/models", "/catalog/ads", "/experiments/ads", STOPPED, RUNNING]
    routes += [f"/catalog/ads/items/{id}" for id in TIMELESS]
    calls = [("GET", route, None) for route in routes]
    calls.append(("POST", f"{RUNNING}/outcomes", {"outcomes": outcomes[:2]}))  # which are duplicates
    return [{"call": call, "reply": managed(host, *call)} for call in calls] + answers


def make_state(path):
    """The answers are those of the host that wrote the state, so that a later one is held to all that it knew."""
    versions = dict.fromkeys(["ads/1.pt", "ads/3.pt"], artifact_path(FORMAT_VERSION).name)
    folded = path.with_suffix(".pt")
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder)
        (store / "ads").mkdir()
        for url, name in versions.items():
            shutil.copy(path.with_name(name), store / url)
        with serving(store) as host:
            change_the_catalog(host, store)
            entries = record_answers(host, run_experiments(host))
        shutil.copytree(store / ".state", path, ignore=shutil.ignore_patterns("lock"))
        shutil.copy(store / "ads/2.pt", folded)
        path.with_suffix(".sql").write_text(in_postgres(store / ".state"))
    write(path, [{"store": versions | {"ads/2.pt": folded.name}}, *entries])


def in_postgres(state):
    """The statements that make a database with the same state."""
    with Postgres(durable=False) as server:
        url = server.url(server.make_database())
        subprocess.run([sys.executable, "-m", "silvergrace", "state", "copy", state, url], check=True)
        dump = subprocess.check_output([programs() / "pg_dump", "--inserts", "--no-owner", url], text=True)
    return "".join(f"{line}\n" for line in dump.splitlines() if line and not line.startswith(("--", "\\")))


def main():
    makers = {artifact_path(FORMAT_VERSION, kind): (make_artifact, kind) for kind in KINDS}
    for path, (make, *arguments) in (makers | {state_path(SCHEMA_VERSION): (make_state,)}).items():
        if path.exists():
            print(f"{path.name} exists, and is left as it is.")
        else:
            make(path, *arguments)


if __name__ == "__main__":
    main()
