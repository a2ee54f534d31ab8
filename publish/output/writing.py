"""The last steps of a publish: build the module, write it and verify the file, once or for each shard."""

import dataclasses
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from silvergrace import artifact
from silvergrace.artifact.set_writer import write_set
from silvergrace.artifact.shards import describe_set, shard_of
from silvergrace.catalog.columns import Items, take_items
from silvergrace.config import Config
from silvergrace.indexing.eligibility import compile_rules
from silvergrace.layers.codec.batch import describe_forward
from silvergrace.machine.progress import stage
from silvergrace.publish.custom.parts import CustomModule
from silvergrace.publish.index.basis import choose_basis
from silvergrace.publish.index.retriever import BuiltModel, SharedByShards, build_retriever
from silvergrace.publish.output.sharding import take_source
from silvergrace.publish.output.verification import verify
from silvergrace.publish.pretrained.flow import load_sharing
from silvergrace.publish.training.trained import TrainedModel

log = logging.getLogger("silvergrace")


@dataclass(frozen=True)
class ModelWriter:
    """Writes the files of one publish, from what they have in common."""

    config: Config
    custom: dict[str, CustomModule]
    manifest: dict[str, Any]  # the keys that do not depend on which items a file holds
    began: float  # by `time.monotonic`
    seed: int
    device: torch.device

    def write(self, built: BuiltModel, items: Items, path: Path) -> dict[str, Any]:
        manifest = self.manifest | {
            "publish": self.manifest["publish"] | {"seconds": round(time.monotonic() - self.began, 3)},
            "shard": None,
            "sizes": built.sizes,
            "eligibility": built.eligibility,
            "own_parts": {role: one.describe() for role, one in self.custom.items()} | self.manifest["own_parts"],
            "forward": describe_forward(),
        }

        def check(path: Path) -> None:
            log.info("Checking the file against the rule interpreter and the eager module.")
            # Optimising would take longer than these few runs.
            with stage("verify", "Checking the file"), torch.no_grad(), torch.jit.optimized_execution(False):
                loaded = load_sharing(built.module, lambda: artifact.load_script(path, self.device))
                built.module.pipeline.to(self.device)
                verify(loaded, built.module, items, built.order, self.seed)

        with stage("write_and_verify", "Writing and checking the file"):
            return artifact.write(built.module.cpu(), manifest, path, check)

    def write_shards(
        self, items: Items, source: TrainedModel | Tensor, rows: list[np.ndarray], folder: Path
    ) -> dict[str, Any]:
        """Writes one shard after another, so that the device holds one at a time. `rows` index into `items`."""
        lists = {name for name, column in items.attributes.items() if np.diff(column.offsets).max() > 1}
        ours = isinstance(source, TrainedModel) and source.layers.encoder is not None
        levels = source.report["sids"]["levels"] if isinstance(source, TrainedModel) and ours else []
        vectors = source.vectors if isinstance(source, TrainedModel) else source
        fitted = choose_basis(vectors, ours, self.seed, self.device)
        shared = SharedByShards(lists, [level["prefixes"] for level in levels], None, fitted)
        del vectors  # which may be on the device
        if isinstance(source, TrainedModel):
            source = dataclasses.replace(source, vectors=source.vectors.cpu(), sids=source.sids.cpu())

        def write_one(index: int, path: Path) -> dict[str, Any]:
            nonlocal shared
            log.info("Building %s, one of %d: %s items.", path.name, len(rows), f"{len(rows[index]):,}")
            folded = {id: row for id, row in items.folded.items() if shard_of(id, len(rows)) == index}
            part = dataclasses.replace(take_items(items, rows[index]), folded=folded)
            with stage("rules", "Compiling the rules"):
                rules = compile_rules(part, self.config)
            local = take_source(source, rows[index], index, len(rows))
            built = build_retriever(part, rules, local, self.config, self.seed, self.device, self.custom, shared)
            del local  # frees memory for the file, which is loaded beside the module to be checked
            shared = shared._replace(tree_items=built.sizes.get("tree_items"))  # which a timing may have chosen
            return self.write(built, part, path)

        return describe_set(write_set(folder, len(rows), write_one))
