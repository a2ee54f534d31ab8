"""Content vectors: what an item is like, as a unit vector, or zeros where nothing is known."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from silvergrace.catalog.columns import Items
from silvergrace.errors import InputError
from silvergrace.indexing.embedding.attributes import attribute_vectors
from silvergrace.indexing.embedding.terms import term_frequencies
from silvergrace.indexing.embedding.text_model import Loader, encode_texts, sentence_model, trained_model
from silvergrace.indexing.strings import rows_in, strings_of
from silvergrace.layers.towers.item_encoder import ContentSpace
from silvergrace.machine.devices import workspace
from silvergrace.machine.parallel import in_threads
from silvergrace.machine.progress import track

CHUNK = 65_536


def content_vectors(
    space: ContentSpace, items: Items, device: torch.device, model: str | None = None, load: Loader | None = None
) -> Tensor:
    """The items' float32 vectors, in `workspace`. `model` says where the space's own model is to be found now."""
    if (attributes := space.attributes) is None:
        return _source_vectors(space, items, device, model, load)
    shape = len(items.ids), space.width + attributes.vectors.size(1)
    vectors = torch.empty(shape, device=workspace(4 * shape[0] * shape[1], device))
    own, rest = vectors[:, : space.width], vectors[:, space.width :]
    for rows, part in zip(rest.split(CHUNK), attribute_vectors(attributes, items, CHUNK)):
        rows.copy_(to_unit(torch.from_numpy(part)))
    own.copy_(_source_vectors(space, items, device, model, load))
    if len(attributes.estimator):
        for rows, part in zip(own.split(CHUNK), rest.split(CHUNK)):
            new = ~rows.any(1)
            rows[new] = to_unit(part[new] @ attributes.estimator.to(part))
    return to_unit(vectors)


def _source_vectors(
    space: ContentSpace, items: Items, device: torch.device, model: str | None, load: Loader | None
) -> Tensor:
    target = workspace(4 * len(items.ids) * space.width, device)
    if space.source == "events":
        padded = torch.cat([space.vectors, space.vectors.new_zeros(1, space.width)])  # row -1
        return to_unit(padded[rows_in(space.keys, items.ids)].to(target, torch.float32))
    if space.source == "embedding":
        return to_unit(torch.from_numpy(embeddings_of(items, space.width)).to(target, copy=True))

    text = text_of(items, "the model was trained on text")
    vectors = np.empty((len(text), space.width), np.float32)
    if space.source == "tfidf":
        terms, projection = strings_of(space.keys), space.vectors.float().numpy()
        starts = range(0, len(text), CHUNK)
        parts = in_threads(lambda start: term_frequencies(text.slice(start, CHUNK), terms) @ projection, starts)
        for start, part in track(zip(starts, parts), "Encoding text", len(starts)):
            vectors[start : start + CHUNK] = part
    else:
        encoder, step = trained_model(space, model or space.model, device, load or sentence_model), 1024
        for start in track(range(0, len(text), step), "Encoding text"):
            vectors[start : start + step] = encode_texts(encoder, text.slice(start, step).to_pylist(), space.prompt)
    return to_unit(torch.from_numpy(vectors).to(target))


def to_unit(vectors: Tensor) -> Tensor:
    """Normalise in place. Rows are first scaled by their largest value, whose square might not fit in float32."""
    tiny = torch.finfo(torch.float32).tiny
    for rows in vectors.split(CHUNK):
        rows /= rows.abs().amax(1, keepdim=True).clamp(min=tiny)
        rows /= rows.norm(dim=1, keepdim=True).clamp(min=tiny)
    return vectors


def describe_content(space: ContentSpace) -> dict[str, Any]:
    """What the manifest says of the content."""
    pinned = {"revision": space.revision, "prompt": space.prompt, "columns": space.columns()}
    return {"source": space.source, "width": space.width} | {name: text for name, text in pinned.items() if text}


def text_of(items: Items, reason: str) -> pa.Array:
    if items.text is None:
        raise InputError(f"{items.name}: there is no text or title column, but {reason}. Add one.")
    return items.text


def embeddings_of(items: Items, width: int) -> np.ndarray:
    if items.embedding is None:
        raise InputError(f"{items.name}: there is no embedding column, but the model was trained on one. Add it.")
    if items.embedding.shape[1] != width:
        raise InputError(
            f"{items.locate(0, 'embedding')}: {items.embedding.shape[1]} values, but the model was trained on "
            f"{width}. Give embeddings from the same source as before, or train again."
        )
    return items.embedding
