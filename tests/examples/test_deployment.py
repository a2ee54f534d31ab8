"""The Dockerfile and the Kubernetes example, without either engine. One real host runs the example's command.

That host is on a database, so what works beside such a host is tried here too.
"""

import json
import re
import tomllib

import kubernetes_validate
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
import yaml

import silvergrace
from silvergrace.cli import main
from silvergrace.cli.commands import app
from silvergrace.publish import build
from silvergrace.serving import limits
from silvergrace.serving.http.access import check_exposure
from tests.docs.pages import ROOT, text
from tests.serving.hosts import serving, wait_until
from tests.test_layout import FOLDERS

DEPLOYMENT, SERVICE = yaml.safe_load_all(text("examples/kubernetes.yaml"))
POD = DEPLOYMENT["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
PORTS = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
DOCKERFILE = dict(re.findall(r"^([A-Z]+) (.*)", text("Dockerfile"), re.MULTILINE))
REQUEST = {"vector": [1, 0], "user": {"age": 30}, "filter": "bid > 1"}


def options_of(arguments):
    command, *rest = arguments
    return typer.main.get_command(app).commands[command].make_context(command, rest).params


def items(**bids):
    rows = [{"item_id": id, "embedding": [9.0 - n, 0], "campaign_id": f"c{n}"} for n, id in enumerate("abcdefgh")]
    return pa.Table.from_pylist([row | {"bid": bids.get(row["item_id"], 2.0)} for row in rows])


def test_the_manifests_fit_the_schema_of_kubernetes():
    for manifest in (DEPLOYMENT, SERVICE):
        kubernetes_validate.validate(manifest, "1.32", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(SERVICE | {"spec": {"selecter": {}}}, "1.32", strict=True)
    assert SERVICE["spec"]["selector"] == DEPLOYMENT["spec"]["template"]["metadata"]["labels"]
    assert all(PORTS[port["targetPort"]] == port["port"] for port in SERVICE["spec"]["ports"])
    assert [mount["name"] for mount in CONTAINER["volumeMounts"]] == [volume["name"] for volume in POD["volumes"]]
    sleep = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert POD["terminationGracePeriodSeconds"] > sleep + limits.PATIENCE_SECONDS + 10


def test_the_image_gets_what_a_wheel_is_built_from_and_both_commands_use_the_hosts_ports():
    project, ignored = tomllib.loads(text("pyproject.toml"))["project"], text(".dockerignore").splitlines()
    assert "*" in ignored
    sent = {line[1:] for line in ignored if line.startswith("!")}
    assert sent == {*FOLDERS, "pyproject.toml", project["readme"], *project["license-files"]}
    assert all((ROOT / name).exists() for name in sent)
    assert DOCKERFILE["ARG"].removeprefix("EXTRAS=") in project["optional-dependencies"]
    assert json.loads(DOCKERFILE["ENTRYPOINT"]) == list(project["scripts"])
    assert DOCKERFILE["USER"].isdigit()  # or Kubernetes could not tell that it is not root
    for arguments in (json.loads(DOCKERFILE["CMD"]), CONTAINER["args"]):
        options = options_of(arguments)
        ports = [options[name] for name in ("port", "management_port", "metrics_port")]
        assert ports == list(PORTS.values()) == list(map(int, DOCKERFILE["EXPOSE"].split()))
        assert (str(options["path"]), options["host"]) == (CONTAINER["volumeMounts"][0]["mountPath"], "0.0.0.0")


@pytest.fixture(scope="module")
def variables(postgres):
    secret = {"inference-token": "one", "management-token": "two", "database-password": postgres.password}
    return {one["name"]: secret[one["valueFrom"]["secretKeyRef"]["key"]] for one in CONTAINER["env"]}


@pytest.fixture(scope="module")
def host(postgres, variables, tmp_path_factory):
    """The example's host, but on loopback, and with the tests' store and database."""
    store, url = tmp_path_factory.mktemp("store"), postgres.url(postgres.make_database())
    build(items(), out=store / "ads/1.pt", device="cpu")
    ours = {"0.0.0.0": "127.0.0.1", options_of(CONTAINER["args"])["state"]: url.replace(f":{postgres.password}", "")}
    with serving(store, *(ours.get(word, word) for word in CONTAINER["args"][2:]), **variables) as host:
        host.store, host.url = store, url
        yield host


def change(host, action, **body):
    reply = host.manage("POST", f"/catalog/ads/{action}", body=body, headers={"Authorization": "Bearer two"})
    assert reply.status == 200, reply.body


def served(host):
    return host.predict(REQUEST, headers={"Authorization": "Bearer one"}).json["ids"]


@pytest.mark.slow
def test_the_probes_need_no_token_and_the_host_writes_nowhere_but_in_the_database(host, variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    check_exposure("0.0.0.0")
    for probe in (CONTAINER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")):
        assert host.call("GET", probe["path"], port=probe["port"]).status == 200
    assert (host.predict(REQUEST).status, served(host)) == (401, list("abcdefgh"))
    assert [path.name for path in host.store.rglob("*")] == ["ads", "1.pt"]
    processes = [psutil.Process(host.process.pid), *host.children()]
    assert [
        part.path
        for one in processes
        for part in one.memory_maps()
        if part.path.startswith("/dev/shm/") and part.size > 2**16
    ] == []


@pytest.mark.slow
def test_a_model_that_follows_and_one_that_is_folded_serve_what_the_host_does(host, postgres, tmp_path, capsys):
    def load(path):
        return silvergrace.load(path, "cpu", state=host.url, name="ads")

    def ids(model):
        return model.retrieve([REQUEST])[0].ids

    early = load(first := host.store / "ads/1.pt")  # before the host has had any change
    change(host, "upsert", items=[{"item_id": id, "bid": 0.5} for id in "ab"], create=False)  # a feed
    change(host, "upsert", items=[{"item_id": "c", "targeting": "age > 40"}])
    change(host, "upsert", items=[{"item_id": id, "embedding": [20, 0], "bid": 3, "campaign_id": id} for id in "xy"])
    change(host, "delete", item_ids=["d"])
    change(host, "pause", item_ids=["e"], campaign_ids=["c5", "y"])
    assert served(host) == ids(load(first)) == list("xgh")
    wait_until(lambda: ids(early) == list("xgh"))
    assert early.item("a") == host.manage("GET", "/catalog/ads/items/a", headers={"Authorization": "Bearer two"}).json

    pq.write_table(items(a=7.0), table := tmp_path / "items.parquet")  # which overrides one of the two bids
    build(table, from_model=first, out=tmp_path / "next.pt", device="cpu")
    assert ids(load(tmp_path / "next.pt")) == list("xagh")
    arguments = (
        "--items",
        table,
        "--from",
        first,
        "--fold",
        host.url,
        "--out",
        tmp_path / "folded.pt",
        "--device",
        "cpu",
    )
    with pytest.raises(SystemExit, match="0"):
        main(["publish", *map(str, arguments)])
    folded = silvergrace.load(tmp_path / "folded.pt", "cpu")
    assert set(ids(folded)) == set("xyaefgh")
    assert postgres.password not in "".join([*capsys.readouterr(), json.dumps(folded.manifest), host.log()])
    assert postgres.password.encode() not in (tmp_path / "folded.pt").read_bytes()


@pytest.mark.slow
def test_its_state_can_be_copied_only_once_it_has_stopped(host, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        main(copy := ["state", "copy", host.url, str(tmp_path / "state")])
    host.process.terminate()
    assert host.process.wait(120) == 0
    with pytest.raises(SystemExit, match="0"):
        main(copy)
