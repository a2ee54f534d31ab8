"""The contract of a user's own parts, as a test that they can run."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional as F

from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.model import Model, load
from silvergrace.publish import build
from silvergrace.publish.config_file import config_to_dict, load_config
from silvergrace.publish.custom.parts import CustomModule, ModuleSource, load_custom
from silvergrace.publish.custom.trials import TOLERANCE, MadeUpRequest, inputs_for, made_up_requests, run_part
from silvergrace.publish.pretrained.reference import log_probs, tolerance
from silvergrace.publish.pretrained.saved_model import SavedModel
from silvergrace.publish.pretrained.template import prompt_text
from silvergrace.publish.tables import Source, read_items

__all__ = ["check_parts"]

_ITEMS = 32  # all of which the beam holds


def check_parts(
    items: Source,
    *,
    encoder: ModuleSource | None = None,
    ranker: ModuleSource | None = None,
    decoder: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
) -> dict[str, float]:
    """Publishes a few of the items with your parts, and holds the served scores to those of the parts themselves.

    The arguments are those of `build`. Returns each part's greatest difference. Raises InputError for whatever a
    publish would refuse, and AssertionError for a difference that rounding does not explain.
    """
    if encoder is None and ranker is None and decoder is None:
        raise InputError("check_parts has nothing to check. Give an encoder, a ranker or a decoder.")
    settings = load_config(config)
    table = _sample(items, settings, needs_vectors=ranker is not None and encoder is None)
    with tempfile.TemporaryDirectory(prefix="silvergrace-") as folder:
        out, small = Path(folder, "model.pt"), _small_config(settings, decoder is not None)
        build(table, out=out, config=small, device=device, encoder=encoder, ranker=ranker, decoder=decoder)
        model = load(out, device)
    ids = table["item_id"].to_pylist()
    requests = made_up_requests(ids[: settings.encoder.max_history], settings)
    differences: dict[str, float] = {}
    if custom := load_custom(encoder, ranker, {}, False):
        differences |= _check_custom(model, custom, table, requests)
    if decoder is not None:
        differences["decoder"] = _check_decoder(model, SavedModel(decoder), table, requests, settings)
    return differences


def _sample(items: Source, config: Config, needs_vectors: bool) -> pa.Table:
    """Some items from all over the table, without their rules. Vectors that events would train are random."""
    catalog = read_items(items, config)
    rows = np.unique(np.linspace(0, len(catalog.ids) - 1, _ITEMS).astype(int))
    columns = {"item_id": catalog.ids.take(rows)}
    if catalog.embedding is not None:
        columns["embedding"] = catalog.embedding[rows].tolist()
    elif needs_vectors:
        random = torch.randn(len(rows), config.encoder.width, generator=torch.Generator().manual_seed(0))
        columns["embedding"] = F.normalize(random, dim=1).tolist()
    if catalog.sid is not None:
        sids = [
            [cell if cell >= 0 else catalog.sid_tokens[~cell] for cell in sid] for sid in catalog.sid[rows].tolist()
        ]
        columns["sid"] = list(map(json.dumps, sids))
    return pa.table(columns)


def _small_config(config: Config, decodes: bool) -> dict[str, Any]:
    """The settings that reach the parts, with a beam that loses no item."""
    sections = ["user_attributes", "encoder", *(["prompt", "compression"] if decodes else [])]
    kept = {name: section for name, section in config_to_dict(config).items() if name in sections}
    return kept | {"retrieval": {"beams": [_ITEMS], "precision": config.retrieval.precision}}


def _served(model: Model, ids: list[str], requests: list[MadeUpRequest], fields: list[dict[str, Any]]) -> Tensor:
    """The scores [requests, items] of one batch, in which each request has its own `fields`."""
    asked = [{"history": one.history, "user": one.user, "k": len(ids)} | own for one, own in zip(requests, fields)]
    scores = [dict(zip(response.ids, response.scores.tolist())) for response in model.retrieve(asked)]
    return torch.tensor([[found.get(id, torch.nan) for id in ids] for found in scores])


def _difference(name: str, served: Tensor, expected: Tensor, allowed: float) -> float:
    if not (difference := float((served - expected).abs().max())) <= allowed:
        raise AssertionError(f"{name}: served scores differ from its own by {difference:.3g}, over {allowed:.3g}.")
    return difference


@torch.no_grad()
def _check_custom(
    model: Model, parts: dict[str, CustomModule], table: pa.Table, requests: list[MadeUpRequest]
) -> dict[str, float]:
    ids, vectors = table["item_id"].to_pylist(), torch.tensor(table["embedding"].to_pylist())
    queries, differences = vectors[torch.arange(len(requests)) % len(vectors)], {}
    given = [{} if "encoder" in parts else {"vector": query} for query in queries.tolist()]
    for role, custom in parts.items():  # the encoder first, as the ranker reads its queries
        inputs = inputs_for(custom, requests, vectors[: requests[-1].known])
        if role == "encoder":
            queries = run_part(custom, inputs)
            expected = queries @ vectors.T
        else:
            inputs |= {"query": queries, "candidates": vectors.repeat(len(requests), 1, 1)}
            expected = run_part(custom, inputs | {"trend": torch.zeros(len(requests), len(ids))})
        served = _served(model, ids, requests, [{"mode": "ann", "rank": role == "ranker"} | own for own in given])
        differences[role] = _difference(custom.name, served, expected, TOLERANCE * float(expected.abs().max()))
    return differences


def _check_decoder(
    model: Model, saved: SavedModel, table: pa.Table, requests: list[MadeUpRequest], config: Config
) -> float:
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    tokenizer, report = saved.tokenizer(), model.manifest["own_parts"]["decoder"]
    sids = [json.loads(sid) for sid in table["sid"].to_pylist()]
    if tokenizer is not None:
        sids = [[tokenizer.convert_tokens_to_ids(one) if isinstance(one, str) else one for one in sid] for sid in sids]
    family = AutoModelForSeq2SeqLM if saved.kind == "t5" else AutoModelForCausalLM
    dtype = report["precision"] if model.device.type == "cuda" else "float32"
    peer: Any = family.from_pretrained(saved.folder, dtype=dtype, use_safetensors=True, trust_remote_code=False)
    peer.to(model.device)
    asked, expected = [], []
    for request in requests:
        history = sids[: request.known][-config.prompt.max_items :]
        prompt = [token for sid in history for token in sid]
        if tokenizer is not None:
            prompt = tokenizer(prompt_text(tokenizer, config.prompt, history))["input_ids"]
        if prompt:  # `transformers` has no answer to an empty one
            asked.append(request)
            expected.append(log_probs(peer, prompt, sids).sum(1).cpu())
    served = _served(model, table["item_id"].to_pylist(), asked, [{"mode": "generative", "rank": False}] * len(asked))
    return _difference(f"the decoder {saved.name}", served, torch.stack(expected), tolerance(report))
