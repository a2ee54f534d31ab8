"""The contract of a user's own parts, as a test that they can run."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional as F

from silvergrace.config import Config, PromptConfig
from silvergrace.errors import InputError
from silvergrace.model import Model, load
from silvergrace.publish import build
from silvergrace.publish.config_file import config_to_dict, load_config
from silvergrace.publish.custom.parts import CustomModule, ModuleSource, load_custom
from silvergrace.publish.custom.trials import TOLERANCE, MadeUpRequest, inputs_for, made_up_requests, run_part
from silvergrace.publish.pretrained.reference import log_probs, round_like
from silvergrace.publish.pretrained.saved_model import SavedModel
from silvergrace.publish.pretrained.template import prompt_text, token_names
from silvergrace.publish.tables import Source, read_items

__all__ = ["check_parts"]

_ITEMS = 32  # all of which the beam holds
_EXACT = 0.01  # how far a decoder's score may be from that of `transformers`, in float32
_ROUNDINGS = 3  # and beyond that, how many times as far as the same rounding moves those of `transformers`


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
    small = _small_config(settings, decoder is not None)
    model = _published(table, small, device, encoder=encoder, ranker=ranker, decoder=decoder)
    ids = table["item_id"].to_pylist()
    requests = made_up_requests(ids[: settings.encoder.max_history], settings)
    differences: dict[str, float] = {}
    if custom := load_custom(encoder, ranker, {}, False):
        differences |= _check_custom(model, custom, table, requests)
    if decoder is not None:
        decoded = [_Decoded.of(model, ids, requests)]
        del model  # to make room for the next
        if settings.compression.weights == "fp8":  # whose rounding would hide a fault in reading the checkpoint
            plain = {name: section for name, section in small.items() if name != "compression"}
            decoded.append(_Decoded.of(_published(table, plain, device, decoder=decoder), ids, requests))
        differences["decoder"] = _check_decoder(decoded, SavedModel(decoder), table, requests, settings.prompt)
    return differences


def _published(table: pa.Table, config: dict[str, Any], device: str | torch.device | None, **parts: Any) -> Model:
    with tempfile.TemporaryDirectory(prefix="silvergrace-") as folder:
        build(table, out=Path(folder, "model.pt"), config=config, device=device, **parts)
        return load(Path(folder, "model.pt"), device)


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
        sids = catalog.sid[rows].tolist()
        columns["sid"] = [[str(cell) if cell >= 0 else catalog.sid_tokens[~cell] for cell in sid] for sid in sids]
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


class _Decoded(NamedTuple):
    """What one publish of the decoder serves."""

    report: dict[str, Any]  # its entry in the manifest
    device: torch.device
    scores: Tensor  # [requests, items]

    @classmethod
    def of(cls, model: Model, ids: list[str], requests: list[MadeUpRequest]) -> "_Decoded":
        scores = _served(model, ids, requests, [{"mode": "generative", "rank": False}] * len(requests))
        return cls(model.manifest["own_parts"]["decoder"], model.device, scores)


def _check_decoder(
    decoded: list[_Decoded], saved: SavedModel, table: pa.Table, requests: list[MadeUpRequest], config: PromptConfig
) -> float:
    """Holds each to `transformers` in float32, within a few times what the same rounding does to that."""
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    tokenizer = saved.tokenizer()
    vocabulary, names = ({}, {}) if tokenizer is None else (tokenizer.get_vocab(), token_names(tokenizer))
    sids = [[int(one) if one.isdecimal() else vocabulary[one] for one in sid] for sid in table["sid"].to_pylist()]
    histories = [sids[: request.known][-config.max_items :] for request in requests]
    prompts = [[token for sid in history for token in sid] for history in histories]
    if tokenizer is not None:
        prompts = [tokenizer(prompt_text(names, config, history))["input_ids"] for history in histories]
    asked = [row for row, prompt in enumerate(prompts) if prompt]  # `transformers` has no answer to an empty one
    family = AutoModelForSeq2SeqLM if saved.kind == "t5" else AutoModelForCausalLM

    def scores_of(peer: Any) -> Tensor:
        return torch.stack([log_probs(peer, prompts[row], sids).sum(1).cpu() for row in asked])

    def check(one: _Decoded) -> float:
        peer: Any = family.from_pretrained(saved.folder, dtype="float32", use_safetensors=True, trust_remote_code=False)
        expected = scores_of(peer.to(one.device))
        round_like(peer, one.report)
        allowed = _EXACT + _ROUNDINGS * float((scores_of(peer) - expected).abs().max())
        return _difference(f"the decoder {saved.name}", one.scores[asked], expected, allowed)

    return max(map(check, decoded))
