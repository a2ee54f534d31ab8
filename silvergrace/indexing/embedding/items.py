"""Gives items their retrieval vectors and Semantic IDs, without training."""

import copy
import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from silvergrace.catalog.columns import Items
from silvergrace.errors import InputError
from silvergrace.indexing.embedding.content import CHUNK, Loader, content_vectors, embeddings_of
from silvergrace.indexing.embedding.hierarchy import descend
from silvergrace.indexing.embedding.sids import assign_sids, given_sids
from silvergrace.indexing.strings import rows_in
from silvergrace.layers.codec.plan import largest_element
from silvergrace.layers.towers.item_encoder import ItemEncoder, ItemTower


@dataclass(frozen=True)
class TowerInputs:
    """The item tower's inputs."""

    rows: Tensor  # [N], in the id embedding, or -1
    content: Tensor  # [N, content width]
    tokens: Tensor  # [N, L]

    def __len__(self) -> int:
        return len(self.rows)

    def to(self, device: torch.device) -> "TowerInputs":
        return TowerInputs(self.rows.to(device), self.content.to(device), self.tokens.to(device))


@torch.no_grad()
def item_vectors(tower: ItemTower, catalog: TowerInputs) -> Tensor:
    """The items' vectors [N, D], computed on the tower's device and returned on the catalog's."""
    vectors = catalog.content.new_empty(len(catalog), tower.width)
    for rows in (slice(start, start + CHUNK) for start in range(0, len(catalog), CHUNK)):
        inputs = (catalog.rows[rows], catalog.content[rows], catalog.tokens[rows])
        vectors[rows] = tower(*(tensor.to(tower.ids.device) for tensor in inputs))
    return vectors


class EmbeddedItems(NamedTuple):
    """What a model's frozen weights make of items."""

    vectors: Tensor  # float32 [N, D]
    sids: Tensor  # int64 [N, L]
    entries: Tensor  # [N]: each item's entry in the ranker's tables, or 0 if training never saw it
    content: Tensor


def embed_items(
    encoder: ItemEncoder,
    codes: list[int],
    items: Items,
    model: str | None,
    device: torch.device,
    load: Loader | None = None,
) -> EmbeddedItems:
    """Embeds items, by content alone if training never saw them. `codes` are our decoder's vocabularies, if any."""
    if encoder.tower is None:
        vectors = given_vectors(items, encoder.content.width)
        no_sids = torch.zeros(len(vectors), 0, dtype=torch.int64)
        return EmbeddedItems(vectors, no_sids, rows_in(encoder.ids, items.ids) + 1, vectors)
    learned = len(encoder.codebooks) > 0
    content = content_vectors(encoder.content, items, device, model, load)
    given = None if learned and items.sid is None else given_sids(items, codes)
    if learned or given is None:
        tokens = assign_sids(content, list(encoder.codebooks.split(encoder.tower.codes)), device)
    else:
        tokens = given
    rows = rows_in(encoder.ids, items.ids)
    tower = encoder.tower if device.type == "cpu" else copy.deepcopy(encoder.tower).to(device)
    vectors = item_vectors(tower, TowerInputs(rows, content, tokens))
    if given is not None:
        sids = given
    elif not codes:
        sids = tokens[:, :0]
    elif encoder.hierarchical:
        sids = descend(vectors, encoder.sid_codebooks, codes, device)
    else:
        sids = assign_sids(vectors, list(encoder.sid_codebooks.split(codes)), device)
    return EmbeddedItems(vectors, sids, rows + 1, content)


def weights_digest(encoder: ItemEncoder | None) -> str:
    """Tells the towers that make items' vectors and SIDs from any others. It is empty where there are none."""
    if encoder is None or encoder.tower is None:
        return ""
    digest = hashlib.sha256()
    for tensor in (*encoder.tower.state_dict().values(), encoder.sid_codebooks):
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]


def dumped_items(encoder: ItemEncoder, codes: list[int], items: Items) -> EmbeddedItems:
    """The items of a dump, whose `embedding` and `sid` are what these very weights made of them."""
    assert encoder.tower is not None
    vectors = given_vectors(items, encoder.tower.width)
    sids = given_sids(items, codes) if codes else torch.zeros(len(vectors), 0, dtype=torch.int64)
    return EmbeddedItems(vectors, sids, rows_in(encoder.ids, items.ids) + 1, vectors)


def given_vectors(items: Items, width: int | None = None) -> Tensor:
    """The embeddings as they are. `width` is that of those on which a ranker was trained."""
    if width is not None:
        return _within_limit(items, embeddings_of(items, width))
    if items.embedding is None:
        raise InputError(
            f"{items.name} has no embedding column, and there are no events to learn vectors from. "
            "Give --events, or --from an earlier model, or add an embedding to every item."
        )
    return _within_limit(items, items.embedding)


def _within_limit(items: Items, embedding: np.ndarray) -> Tensor:
    if max(embedding.max(), -embedding.min()) > largest_element():
        row = int(abs(embedding).max(1).argmax())
        raise InputError(f"{items.locate(row, 'embedding')}: an element is beyond ±1e15. Scale the vectors down.")
    return torch.from_numpy(embedding)
