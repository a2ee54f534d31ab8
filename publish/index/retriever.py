"""Builds the one module from a catalog, its vectors and any trained layers."""

import copy
import dataclasses
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from silvergrace.catalog.columns import Items
from silvergrace.config import Config, IndexConfig
from silvergrace.indexing.boosts import list_boosts, range_lifts
from silvergrace.indexing.cache import build_cache
from silvergrace.indexing.eligibility import Rules, build_eligibility
from silvergrace.indexing.strings import string_table
from silvergrace.indexing.trie import build_trie
from silvergrace.indexing.value import build_value, estimate_names
from silvergrace.layers.ann.basis import Basis
from silvergrace.layers.ann.cache import EmbeddingCache
from silvergrace.layers.codec.requests import Codec
from silvergrace.layers.codec.strings import StringTable
from silvergrace.layers.pipeline import Pipeline
from silvergrace.layers.retriever import Retriever
from silvergrace.limits import MAX_K
from silvergrace.machine.progress import stage
from silvergrace.publish.custom.parts import CustomModule
from silvergrace.publish.index.basis import FittedBasis, choose_basis
from silvergrace.publish.index.boost import build_boost
from silvergrace.publish.index.generator import build_generator
from silvergrace.publish.index.ivf import build_ivf
from silvergrace.publish.index.matcher import build_matcher
from silvergrace.publish.index.texts import build_source, build_texts
from silvergrace.publish.pretrained.flow import Pretrained
from silvergrace.publish.training.trained import FormerItems, TrainedModel

log = logging.getLogger("silvergrace")


class BuiltModel(NamedTuple):
    """The module to write, and what the manifest says of it."""

    module: Retriever  # its codec on the CPU, and each part of its pipeline where it was built
    order: Tensor  # row r holds the item `order[r]` of the table
    sizes: dict[str, Any]
    eligibility: dict[str, int]


class SharedByShards(NamedTuple):
    """What a shard takes from the whole catalog, so that all shards treat a request alike."""

    lists: set[str]  # the columns in which some item has several values
    nodes: list[int]  # at each level of the trie
    tree_items: list[int] | None  # the limits of parallel verification, once a shard has chosen them
    fitted: FittedBasis | None


def build_retriever(
    items: Items,
    rules: Rules,
    source: TrainedModel | Tensor,
    config: Config,
    seed: int,
    device: torch.device,
    custom: dict[str, CustomModule] | None = None,
    shared: SharedByShards | None = None,
    pretrained: Pretrained | None = None,
) -> BuiltModel:
    """Indexes the items. `source` is what training gave, or the vectors alone; `custom` is the user's modules."""
    custom = custom or {}
    trained = source if isinstance(source, TrainedModel) else None
    vectors = source.vectors if isinstance(source, TrainedModel) else source
    searchable = pretrained is None or pretrained.searchable
    layers = trained.layers if trained else None
    encoder = layers.encoder if layers else None
    sids = pretrained.sids() if pretrained else trained.sids if trained and encoder else None
    with stage("lists", "Clustering the vectors"):
        fitted = shared.fitted if shared else choose_basis(vectors, encoder is not None, seed, device)
        if fitted:  # a shard that is written moves its own to the CPU
            fitted = fitted._replace(basis=copy.deepcopy(fitted.basis))
        lists, order = build_ivf(vectors, fitted, config.index if searchable else IndexConfig(lists=1), seed, device)
        order = order.cpu()
    orders = [order.numpy()]
    sizes: dict[str, Any] = {"items": len(vectors), "width": vectors.size(1), "lists": len(lists.centroids)}
    sizes |= {"probes": lists.probes, "scanned": lists.scanned}
    if sids is not None:
        with stage("trie", "Building the trie"):
            trie = build_trie(sids.to(device)[order])
            orders.append(order[trie.trie.rows.cpu()].numpy())
    with stage("eligibility", "Indexing rules and attributes"), ThreadPoolExecutor(1) as pool:
        ids = pool.submit(lambda: string_table(items.ids.take(orders[0])))
        rules = rules._replace(circuit=rules.circuit.to(device))
        eligibility = build_eligibility(items, rules, orders, config, shared.lists if shared else ())
        log.info(
            f"{eligibility.report['empty_targeting']:,} of {len(vectors):,} items have no targeting and are open to "
            f"everyone; there are {eligibility.report['distinct_rules']:,} distinct rules"
        )
    with stage("texts", "Compressing rules and titles"):
        texts = build_texts(items, rules.rule_of, orders[0])
    with stage("cache", "Quantising the vectors"):
        basis = fitted.basis if fitted else None
        former, former_ids = _build_former(trained.former if trained else None, basis, device)
        cache = build_cache(vectors, order, device, trained.entries if trained else None, former, basis)
    if trained:
        sizes["former_items"] = len(cache.halves) - len(vectors)

    value, boost, generator = build_value(items, config, order), None, None
    if built := build_boost(layers, value, vectors if searchable else None, cache.entries[: len(vectors)].cpu()):
        boost, unit = built
        lists.boosted = list_boosts(boost.table, lists, unit) if searchable else None
        if sids is not None and (pretrained is None or boost.trend is None):  # as `Pipeline.steers_beam`
            by_position = boost.beam_gain * boost.table[:, trie.trie.rows.cpu()]
            trie.trie.lifts = torch.nn.Buffer(range_lifts(by_position, trie.trie.starts).to(device))
    if decoder := pretrained.model.decoder if pretrained else layers and layers.decoder:
        prefix = config.retrieval.matcher == "prefix"
        matcher = build_matcher(rules.circuit, torch.from_numpy(rules.rule_of[orders[1]]), trie) if prefix else None
        states = (encoder.width, encoder.max_history + 1) if encoder else (0, 0)
        retrieval, nodes = config.retrieval, shared.nodes if shared else None
        if shared and shared.tree_items and retrieval.tree is True:
            retrieval = dataclasses.replace(retrieval, tree=tuple(shared.tree_items[:-1]))
        generator = build_generator(decoder, trie, eligibility.views[1], matcher, retrieval, states, nodes)
        sizes |= {"trie_nodes": trie.nodes, "beams": generator.widths}
        sizes["tree_items"] = generator.tree_items
    pipeline = Pipeline(
        targeting=eligibility.targeting,
        eligibility=eligibility.views[0],
        cache=cache,
        lists=lists,
        encoder=encoder,
        generator=generator,
        ranker=layers.ranker if layers else None,
        candidates_per_result=config.retrieval.candidates_per_result,
        min_candidates=config.retrieval.min_candidates,
        ann_share=config.retrieval.ann_share,
        rescore=config.index.rescore,
        own_encoder=custom["encoder"].part if "encoder" in custom else None,
        own_ranker=custom["ranker"].part if "ranker" in custom else None,
        tasks=layers.tasks if layers else None,
        value=value,
        vectors=config.retrieval.vectors if encoder else 1,
        boost=boost,
        prompt_column=sum(one.tokenizer.count for one in custom.values()) if pretrained else -1,
        searchable=searchable,
    )
    codec = Codec(
        ids=ids.result(),
        constraints=eligibility.encoder,
        features=layers.features if layers else None,
        width=vectors.size(1),
        max_history=encoder.max_history if encoder else config.encoder.max_history if custom else 0,
        max_k=MAX_K,
        own_encoder=custom["encoder"].tokenizer if "encoder" in custom else None,
        own_ranker=custom["ranker"].tokenizer if "ranker" in custom else None,
        declared=dict(config.user_attributes),
        marks={name: mark for name, mark in config.columns.marks(config.columns.users).items() if mark},
        former_ids=former_ids,
        valued=value is not None,
        prompt=pretrained.encoder(order) if pretrained else None,
        searchable=searchable,
        estimates=estimate_names(config)[1:] if layers else [],
    )
    item_encoder, record = (layers.item_encoder, layers.record) if layers else (None, None)
    module = Retriever(codec, pipeline, item_encoder, texts, build_source(items, orders[0]), record)
    sizes |= {"codes": module.codes()} if generator else {}
    return BuiltModel(module.eval().requires_grad_(False), order, sizes, eligibility.report)


def _build_former(
    former: FormerItems | None, basis: Basis | None, device: torch.device
) -> tuple[EmbeddingCache | None, StringTable | None]:
    if former is None or not len(former.ids):
        return None, None
    cache = build_cache(former.vectors, torch.arange(len(former.ids)), device, former.entries, basis=basis)
    return cache, string_table(former.ids)
