"""Fits the space of content vectors, in which `content_vectors` then places any catalog, the first included."""

import logging
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import torch
from scipy import sparse
from torch import Tensor

from silvergrace.catalog.columns import Items, take_items
from silvergrace.config import ContentConfig
from silvergrace.indexing.embedding.attributes import attribute_vectors
from silvergrace.indexing.embedding.content import CHUNK, text_of, to_unit
from silvergrace.indexing.embedding.terms import choose_terms, term_frequencies
from silvergrace.indexing.embedding.text_model import PROBE, document_prompt, encode_texts, hub_revision, sentence_model
from silvergrace.indexing.strings import rows_in, string_table
from silvergrace.layers.codec.strings import StringTable
from silvergrace.layers.towers.item_encoder import AttributeSpace, ContentSpace
from silvergrace.publish.training.attributes import fit_attributes

log = logging.getLogger("silvergrace")

SAMPLE = 200_000  # texts that the vocabulary and the projection are fitted to
CONTENT_CLASSES = ContentSpace, AttributeSpace, StringTable  # of which a content space is made


def fit_content(
    items: Items, together: sparse.csr_array, config: ContentConfig, seed: int, types: Mapping[str, str] = {}
) -> ContentSpace:
    """Fits the content space. A catalog without content uses `together` [N, groups]: the items used together.

    `types` are the declared types of the columns.
    """
    attributes = fit_attributes(items, config, seed, types) if config.columns else None
    space = _fit_source(items, together, config, seed)
    if attributes is not None and space.source == "events":
        attributes.estimator = _fit_estimator(space, attributes, items)
    space.attributes = attributes
    return space


def _fit_source(items: Items, together: sparse.csr_array, config: ContentConfig, seed: int) -> ContentSpace:
    if config.model is not None:
        text_of(items, f"content.model is {config.model!r}")
        return _pin_model(config.model)
    if items.embedding is not None:
        width = items.embedding.shape[1]
        return ContentSpace("embedding", width, "", string_table([]), torch.zeros(0, width))
    if items.text is not None:
        rows = np.random.default_rng(seed).choice(len(items.text), min(SAMPLE, len(items.text)), replace=False)
        texts = items.text.take(np.sort(rows))
        terms = choose_terms(texts, 4 * config.width)
        if len(terms):
            return _fit_tfidf(texts, terms, config.width, seed)
    log.info("%s has no text and no embedding, so its content vectors come from the events.", items.name)
    return _fit_events(items, together, config.width, seed)


def _pin_model(name: str) -> ContentSpace:
    model = sentence_model(name, torch.device("cpu"))
    prompt = document_prompt(model)
    probe = to_unit(torch.tensor(encode_texts(model, [PROBE], prompt), dtype=torch.float32))[0]
    keys, vectors = string_table([]), torch.zeros(0, len(probe))
    return ContentSpace("model", len(probe), name, keys, vectors, hub_revision(name), prompt, probe)


def _fit_tfidf(texts: pa.Array, terms: pa.Array, width: int, seed: int) -> ContentSpace:
    from sklearn.preprocessing import normalize

    frequencies = term_frequencies(texts, terms)
    holders = np.bincount(frequencies.indices, minlength=len(terms))
    rarity = (1 + np.log((1 + len(texts)) / (1 + holders))).astype(np.float32)
    _, directions = _svd(normalize(frequencies @ sparse.diags_array(rarity)), width, seed)
    vectors = torch.tensor(directions * rarity[:, None], dtype=torch.float16).contiguous()
    return ContentSpace("tfidf", vectors.size(1), "", string_table(terms), vectors)


def _fit_events(items: Items, together: sparse.csr_array, width: int, seed: int) -> ContentSpace:
    used = np.flatnonzero(together.sum(1))
    matrix = together[used][:, together.sum(0) > 0].sign()
    # Without this scaling the directions would describe only the popular items and the long histories.
    matrix = sparse.diags_array(matrix.sum(1) ** -0.5) @ matrix @ sparse.diags_array(matrix.sum(0) ** -0.5)
    coordinates, _ = _svd(matrix, width, seed)
    vectors = to_unit(torch.tensor(coordinates, dtype=torch.float32)).half().contiguous()
    return ContentSpace("events", vectors.size(1), "", string_table(items.ids.take(used)), vectors)


def _fit_estimator(space: ContentSpace, attributes: AttributeSpace, items: Items) -> Tensor:
    """A ridge regression of the events' vectors on the attributes', so that a new item resembles those in training."""
    used = take_items(items, np.flatnonzero(rows_in(space.keys, items.ids) >= 0))
    width = attributes.vectors.size(1)
    gram, moments = torch.eye(width).double(), torch.zeros(width, space.width).double()
    for part, targets in zip(attribute_vectors(attributes, used, CHUNK), space.vectors.split(CHUNK)):
        inputs = to_unit(torch.from_numpy(part)).double()
        gram, moments = gram + inputs.T @ inputs, moments + inputs.T @ targets.double()
    return torch.linalg.solve(gram, moments).float().contiguous()


def _svd(matrix: sparse.csr_array, width: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows' coordinates and the columns' directions, in at most `width` dimensions."""
    from sklearn.utils.extmath import randomized_svd

    left, values, right = randomized_svd(matrix, min(width, *matrix.shape), n_iter=5, random_state=seed % 2**32)
    rank = int((values > 1e-4 * values[0]).sum())
    return left[:, :rank] * values[:rank], right[:rank].T


def with_former_content(content: Tensor, together: sparse.csr_array) -> Tensor:
    """Adds the former items' content vectors, borrowed from the catalog's items that were used with each."""
    count = len(content)
    if together.shape[0] == count:
        return content
    used = np.flatnonzero(together[:count].sum(1))
    former = together[count:].sign()
    windows = np.flatnonzero(former.sum(0))
    beside = together[used][:, windows].sign().T @ content[torch.from_numpy(used)].cpu().numpy()
    borrowed = former[:, windows] @ to_unit(torch.from_numpy(beside)).numpy()
    return torch.cat([content, to_unit(torch.from_numpy(borrowed)).to(content)])
