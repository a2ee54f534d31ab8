"""The public names. A release may add to them, and never takes one away or changes its meaning."""

import dataclasses
import inspect

import pytest
import torch
import typer.main

import silvergrace
import silvergrace.testing
import silvergrace.torchrec
from silvergrace.cli.commands import app
from silvergrace.export.codec import PackageCodec
from silvergrace.layers.retriever import Retriever
from silvergrace.request.parsing import Request

LISTS = ["candidates", "fields", "exclude_campaigns", "exclude_advertisers"]


def signature(function):
    """A signature, without its annotations."""
    found = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return str(inspect.Signature(parameters))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    (folder / "items.jsonl").write_text('{"item_id": "a", "embedding": [1, 0]}\n')
    silvergrace.publish.build(folder / "items.jsonl", out=folder / "model.pt")
    return folder / "model.pt"


def test_python():
    assert silvergrace.__all__ == ["InputError", "Model", "Response", "StaleError", "load"]
    assert silvergrace.publish.__all__ == ["build"]
    assert issubclass(silvergrace.InputError, ValueError)
    methods = {
        "retrieve": "(self, requests, errors='raise')",
        "warmup": "(self, k=1024)",
        "explain": "(self, request, item_id)",
        "pause": "(self, item_ids=(), *, campaign_ids=(), advertiser_ids=())",
        "resume": "(self, item_ids=(), *, campaign_ids=(), advertiser_ids=())",
        "upsert": "(self, items, *, create=True)",
        "item": "(self, item_id)",
        "delete": "(self, item_ids)",
    }
    assert {name for name in vars(silvergrace.Model) if name[0] != "_"} == {"backend", "device", "manifest", *methods}
    assert {name: signature(getattr(silvergrace.Model, name)) for name in methods} == methods
    assert signature(silvergrace.load) == "(path, device=None, backend='auto', *, state=None, name=None)"
    assert signature(silvergrace.publish.build) == (
        "(items, *, out, events=None, users=None, config=None, epochs=None, holdout=False, from_model=None, seed=0, "
        "device=None, encoder=None, ranker=None, decoder=None, catalog_as_of=None, shards=1)"
    )


def test_testing():
    assert {name: signature(getattr(silvergrace.testing, name)) for name in silvergrace.testing.__all__} == {
        "check_parts": "(items, *, encoder=None, ranker=None, decoder=None, config=None, device=None)"
    }


def test_torchrec():
    assert {name: signature(getattr(silvergrace.torchrec, name)) for name in silvergrace.torchrec.__all__} == {
        "embeddings": "(tables, feature)",
        "encoder": "(tables, *, history=None, attributes=(), ids=None, tower=None, max_values=64)",
        "events": "(batch, *, history, user_ids, ids=None)",
        "requests": "(batch, *, history=None, ids=None)",
    }


def test_recommend(path):
    schema = torch.jit.load(path).recommend.schema
    assert [(one.name, one.type.annotation_str, one.has_default_value()) for one in schema.arguments[1:]] == [
        ("history", "List[str]", False),
        ("user", "Dict[str, List[str]]", False),
        ("k", "int", False),
        ("mode", "str", False),
        ("time", "float", False),
        ("filter", "Optional[str]", True),
        ("exclude", "Optional[List[str]]", True),
        ("vector", "Union[Tensor, List[float], NoneType]", True),
        ("cap", "Optional[Dict[str, int]]", True),
        ("prompt_ids", "Optional[List[int]]", True),
        *((name, "Optional[List[str]]", True) for name in LISTS),
    ]
    ids, scores = torch.jit.load(path).recommend([], {}, 1, "ann", 1772366400.0, vector=[1.0, 0.0])
    assert (ids, type(scores)) == (["a"], torch.Tensor)


def test_a_packages_codec_takes_the_arguments_of_recommend():
    assert signature(PackageCodec.encode) == signature(Retriever.recommend).replace("prompt_ids=None", "rank=True")


def test_requests_and_responses(path):
    fields = {field.name for field in dataclasses.fields(Request)} - {"fractions"}
    assert fields >= {"prompt_ids", *LISTS}
    fields -= {"prompt_ids", *LISTS}
    assert fields == {"user_id", "history", "user", "filter", "exclude", "vector", "k", "mode", "rank", "cap", "time"}
    (response,) = silvergrace.load(path).retrieve([{"vector": [1, 0]}])
    assert [(name, type(getattr(response, name)).__name__) for name in response.to_dict()] == [
        ("ids", "list"),
        ("scores", "ndarray"),
        ("sources", "ndarray"),
        ("mode", "str"),
        ("model_version", "str"),
    ]


def test_commands():
    commands = dict(typer.main.get_command(app).commands)
    commands |= {f"state {name}": one for name, one in commands.pop("state").commands.items()}
    assert {name: " ".join(p.opts[0] + "!" * p.required for p in one.params) for name, one in commands.items()} == {
        "demo": "--out --serve --device",
        "publish": "--items! --events --users --config --epochs --holdout --from --fold --catalog-as-of --seed --out! "
        "--shards --device --encoder --ranker --decoder",
        "query": "model! requests --out --state --name --device",
        "dump": "model! --state --name --out!",
        "explain": "model! request! item_id! --device",
        "inspect": "model! --json",
        "compare": "model! --events! --users --exclude-seen --validation --after --until --against "
        "--fail-below --out! --device",
        "export": "model! --out! --k --mode --cap --device",
        "serve": "path! --state --max-stale --host --port --management-port --metrics-port --device",
        "state copy": "source! target!",
        "state move": "state! old! new!",
        "state drop": "state! name!",
    }


def test_config_keys(path):
    assert {name: " ".join(keys) for name, keys in silvergrace.load(path).manifest["config"].items()} == {
        "columns": "items events users date_order lists",
        "user_attributes": "",
        "item_attributes": "",
        "content": "model width columns",
        "sid": "method levels codes branches",
        "encoder": "width layers heads max_history",
        "decoder": "width layers heads feed_forward epochs",
        "prompt": "text separator item max_items",
        "compression": "weights sparsity recovery_epochs max_recall_loss",
        "ranker": "hidden epochs tasks",
        "trend": "half_lives",
        "value": "formula",
        "training": "epochs patience batch_events learning_rate input_dropout dropout negatives validation_share "
        "positives weights",
        "index": "lists probes scanned rescore",
        "filter": "bloom_bits bloom_hashes exact_planes",
        "retrieval": "beams min_candidates candidates_per_result ann_share vectors items_per_sid matcher tree "
        "precision",
    }


def test_manifest_keys(path):
    assert set(silvergrace.load(path).manifest) == {
        "catalog_as_of",
        "checksums",
        "compression",
        "config",
        "eligibility",
        "format_version",
        "forward",
        "model_version",
        "modes",
        "own_parts",
        "publish",
        "shard",
        "silvergrace_version",
        "sizes",
        "torch_version",
        "training",
    }
