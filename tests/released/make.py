"""Writes the files of the present formats, and records their answers: `python -m tests.released.make`.

It leaves a file that exists, as those of a released format are never made again. Before that, delete one to remake it.
"""

import json
import shutil
import tempfile
from pathlib import Path

import silvergrace
from silvergrace.artifact.archive import FORMAT_VERSION
from silvergrace.serving.storage.sqlite.schema import SCHEMA_VERSION
from tests.released.models import (
    AS_OF,
    KINDS,
    NOON,
    OWN_SID,
    REQUESTS,
    UPSERT,
    artifact_path,
    files_of,
    record_of,
    state_path,
)
from tests.serving.hosts import serving, wait_until

STOPPED, RUNNING = "/experiments/ads/stopped", "/experiments/ads/running"
ARMS = [{"name": "old", "weight": 1}, {"name": "né", "weight": 1, "mode": "ann"}]
USERS = [{"user_id": f"u{user}", "k": 1, "time": NOON} for user in range(120)]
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
        requests = [usual | {"mode": mode} | request for request in REQUESTS for mode in model.manifest["modes"]]
        if model.manifest["compression"]:  # only its own scores show the decoder's weights
            requests += [request | {"rank": False} for request in requests if request["mode"] == "generative"]
        entries += [answered(model, file, request) for request in requests]
        model.upsert([upsert])
        entries += [answered(model, file, request | {"filter": "price < 2"}, upsert=upsert) for request in requests[:3]]
    write(path, entries)


def answered(model, file, request, **more):
    return {"file": file.name, **more, "request": request, "response": model.retrieve([request])[0].to_dict()}


def change_everything(host):
    """Leaves rows in every table, and every field of a stored row or experiment set. Returns the outcomes."""

    def manage(method, path, body=None):
        reply = host.manage(method, path, body=body)
        assert reply.status == 200, reply.body
        return reply.json

    manage("POST", "/models?url=ads/3.pt")
    manage("PUT", "/models/ads/1/set-default")
    flight = {"start": NOON - 60, "end": NOON + 60, "targeting": "tier = 'gold'"}
    rows = [
        UPSERT | flight | {"item_id": "café", "sid": [1, 0, 1], "tags": ["a", 7], "offer": True, "note": None},
        UPSERT | {"item_id": "sku-5", "campaign_id": 7},
        UPSERT | {"item_id": "007", "advertiser_id": "acme"},
        UPSERT | {"item_id": "over", "end": NOON},
    ]
    manage("POST", "/catalog/ads/upsert", {"items": rows})
    manage("POST", "/catalog/ads/delete", {"item_ids": ["sku-10"]})
    manage("POST", "/catalog/ads/pause", {"item_ids": ["sku-15"], "campaign_ids": [7], "advertiser_ids": ["acme"]})

    manage("PUT", STOPPED, {"arms": [ARMS[0], ARMS[1] | {"version": "3"}], "salt": "pepper"})
    host.infer(USERS[:5])
    wait_until(lambda: any(arm["users"] for arm in manage("GET", STOPPED)["analysis"]["arms"]))
    manage("POST", f"{STOPPED}/stop")
    for weight, users in ((1, USERS[:90]), (1.5, USERS[90:])):
        manage("PUT", RUNNING, {"arms": [ARMS[0], ARMS[1] | {"weight": weight}]})
        host.infer([*users, users[0] | {"filter": "price <"}])
    outcomes = [{"user_id": f"u{user}", "metric": "spend", "value": user % 7, "id": 1} for user in range(0, 130, 2)]
    manage("POST", f"{RUNNING}/outcomes", {"outcomes": outcomes})
    return outcomes


def record_answers(host, outcomes):
    """The reports come first in the record, and count its requests, which a replay would count again."""
    requests = [EVERYTHING, EVERYTHING | {"filter": "tags = 7 AND offer = true AND note IS NULL"}, *USERS[:8]]
    answers = [{"request": request, "response": host.predict(request).json} for request in requests]

    def logged():
        return sum(arm["requests"] for arm in host.manage("GET", RUNNING).json["analysis"]["arms"])

    wait_until(lambda: logged() == len(USERS) + 2 + 8)
    calls = [("GET", route, None) for route in ("/models", "/catalog/ads", "/experiments/ads", STOPPED, RUNNING)]
    calls.append(("POST", f"{RUNNING}/outcomes", {"outcomes": outcomes[:2]}))  # which are duplicates
    return [{"call": call, "reply": host.manage(*call[:2], body=call[2]).json} for call in calls] + answers


def make_state(path):
    """The answers are those of the host that wrote the state, so that a later one is held to all that it knew."""
    versions = dict.fromkeys(["ads/1.pt", "ads/3.pt"], artifact_path(FORMAT_VERSION).name)
    with tempfile.TemporaryDirectory() as store:
        Path(store, "ads").mkdir()
        for url, name in versions.items():
            shutil.copy(path.with_name(name), Path(store, url))
        with serving(store) as host:
            entries = record_answers(host, change_everything(host))
        shutil.copytree(Path(store, ".state"), path, ignore=shutil.ignore_patterns("lock"))
    write(path, [{"store": versions}, *entries])


def main():
    makers = {artifact_path(FORMAT_VERSION, kind): (make_artifact, kind) for kind in KINDS}
    for path, (make, *arguments) in (makers | {state_path(SCHEMA_VERSION): (make_state,)}).items():
        if path.exists():
            print(f"{path.name} exists, and is left as it is.")
        else:
            make(path, *arguments)


if __name__ == "__main__":
    main()
