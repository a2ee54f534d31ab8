"""What clients of TorchServe and of Triton expect of the inference port, beyond a plain call."""

import json
import subprocess
import time

import numpy as np
import pytest

from tests.serving.hosts import REQUEST, wait_until

triton = pytest.importorskip("tritonclient.http")


def curl(host, folder, *options):
    url = f"http://{host.addresses['inference']}/predictions/ads"
    run = subprocess.run(["curl", "-sS", "--noproxy", "*", url, *options], cwd=folder, capture_output=True, check=True)
    return json.loads(run.stdout)


def test_curl_as_torchserves_manual_uses_it(host, tmp_path):
    text = json.dumps(REQUEST | {"exclude": ["é--"] * 2000}, indent=1, ensure_ascii=False)
    (tmp_path / "r.json").write_text(text, "utf-8-sig", newline="\r\n")
    wanted = host.predict().json["ids"]
    for options in (["-T", "r.json"], ["-F", "data=@r.json"], ["-F", "data=<r.json"], ["-XPUT", "-F", "body=@r.json"]):
        assert curl(host, tmp_path, *options)["ids"] == wanted, options
    for options in (["-F", "file=@r.json"], ["-F", "data=@r.json", "-F", "k=3"], ["-F", "data={}", "-F", "data={}"]):
        assert "only field" in curl(host, tmp_path, *options)["message"], options


@pytest.mark.parametrize("kind", ["multipart/form-data", "multipart/form-data; boundary=x"])
def test_a_form_that_is_cut_short(host, kind):
    body = b'--x\r\nContent-Disposition: form-data; name="data"\r\n\r\n{}'
    assert "must be whole" in host.predict(body, headers={"Content-Type": kind}).json["message"]


def test_a_column_of_requests_gets_a_column_of_responses(host):
    texts = [[json.dumps(REQUEST | {"k": k})] for k in (1, 2)]
    with triton.InferenceServerClient(host.addresses["inference"]) as client:
        for binary in (True, False):
            tensor = triton.InferInput("request", [2, 1], "BYTES").set_data_from_numpy(np.array(texts, object), binary)
            rows = client.infer("ads", [tensor]).as_numpy("response")
            assert [len(json.loads(text)["ids"]) for (text,) in rows] == [1, 2]
    nested = {"inputs": [{"name": "request", "datatype": "BYTES", "shape": [2, 1], "data": texts}]}
    assert host.call("POST", "/v2/models/ads/infer", nested).json["outputs"][0]["shape"] == [2, 1]


def test_configuration(host):
    with triton.InferenceServerClient(host.addresses["inference"]) as client:
        config, metadata = client.get_model_config("ads"), client.get_model_metadata("ads")
        assert config == client.get_model_config("ads", "10")
        assert (config["name"], config["max_batch_size"]) == ("ads", 0)
        for side in ("input", "output"):
            (tensor,) = metadata[f"{side}s"]
            assert config[side] == [{"name": tensor["name"], "data_type": "TYPE_STRING", "dims": tensor["shape"]}]
    for path in ("other/config", "ads/versions/3/config", "other/stats", "ads/versions/3/stats"):
        assert host.call("GET", f"/v2/models/{path}").status == 404


def test_statistics_add_up_over_the_front_ends(host):
    def read(*model):
        with triton.InferenceServerClient(host.addresses["inference"]) as client:
            return client.get_inference_statistics(*model)["model_stats"]

    (other, before), began = read("ads"), time.time()
    for _ in range(8):
        assert host.predict(model="ads/10").status == 200
    assert ["error" in one for one in host.infer([REQUEST, {"k": 0}, {"filter": "<"}], "10")] == [False, True, True]
    ended = time.time()
    wait_until(lambda: read("ads", "10")[0]["execution_count"] == before["execution_count"] + 9)
    wait_until(
        lambda: read("ads", "10")[0]["inference_stats"]["compute_infer"]["count"] >= before["execution_count"] + 9
    )
    (after,) = read("ads", "10")
    assert read() == read("ads") == [other, after]
    assert (after["name"], after["version"], after["inference_count"]) == ("ads", "10", before["inference_count"] + 9)
    assert began < after["last_inference"] / 1000 < ended + 0.001
    was, now = before["inference_stats"], after["inference_stats"]
    counts = {name: now[name]["count"] - was[name]["count"] for name in now if now[name]["ns"] > was[name]["ns"]}
    computed = dict.fromkeys(("success", "queue", "compute_input", "compute_infer", "compute_output"), 9)
    assert counts == computed | {"fail": 2}
    assert now["success"]["ns"] - was["success"]["ns"] < (ended - began) * 1e9
