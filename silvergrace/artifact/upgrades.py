"""Brings an earlier format's manifest and layers up to the present format. Nothing here needs torch.

A file is read into plain data, each upgrade changes that data in place, and today's classes are built from the result.
So layers may be renamed or reshaped freely: say here how the earlier data becomes the new.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from silvergrace.catalog.column_names import OWNERS, column_name

Manifest = dict[str, Any]


@dataclass
class Layer:
    """One module of a file, as data."""

    kind: str  # the name of its class
    arguments: dict[str, Any] = field(default_factory=dict)  # all its attributes but tensors and children
    tensors: dict[str, Any] = field(default_factory=dict)  # its parameters and buffers
    children: dict[str, "Layer"] = field(default_factory=dict)
    scripted: Any = None  # a user's own TorchScript module, in place of all of the above

    def every(self, kind: str) -> Iterator["Layer"]:
        """The layers of that kind, from this one down."""
        if self.kind == kind:
            yield self
        for child in list(self.children.values()):
            yield from child.every(kind)


class Upgrade(NamedTuple):
    """The steps from one format to the next. `layers` gets the manifest as the present format has it."""

    manifest: Callable[[Manifest], None]
    layers: Callable[[Layer, Manifest], None]


def _manifest_from_1(manifest: Manifest) -> None:
    if as_of := manifest.get("catalog_as_of"):
        manifest["publish"] = {"began": as_of, "seconds": 0.0, "as_of_given": True}
        manifest["publish"] |= {"folded_blindly": True} if "table_as_of" in manifest else {}
    if columns := manifest.get("config", {}).get("columns"):
        columns["lists"], manifest["config"]["item_attributes"] = {}, {}
    if training := manifest.get("config", {}).get("training"):
        training["positives"] = None
    if (retrieval := manifest.get("config", {}).get("retrieval")) and retrieval["precision"] == "float32":
        retrieval["precision"] = None  # the default, which now follows a checkpoint


def _layers_from_1(root: Layer, manifest: Manifest) -> None:
    for old, new in {"OwnPart": "CustomPart", "OwnTokenizer": "CustomTokenizer"}.items():
        for layer in list(root.every(old)):
            layer.kind = new
    for retriever in root.every("Retriever"):
        retriever.arguments |= {"source": None, "record": None}
    for pipeline in root.every("Pipeline"):
        pipeline.arguments |= {"boost": None, "prompt_column": -1, "searchable": True}
        for codec in root.every("Codec"):
            codec.arguments["valued"] = "value" in pipeline.children
            tasks = map(column_name, manifest["config"]["ranker"]["tasks"])
            codec.arguments["estimates"] = ["relevance", *tasks] if "tasks" in pipeline.children else []
    for summary in root.every("EventSummary"):
        summary.tensors["totals"] = summary.tensors["statistics"].new_zeros(0, 0)
    for trie in root.every("Trie"):
        trie.tensors["lifts"] = trie.tensors["rows"].new_zeros(0, 0).float()
    for cache in root.every("EmbeddingCache"):
        cache.arguments["basis"] = None
    for lists in root.every("InvertedLists"):
        lists.arguments["boosted"] = None
        lists.tensors["margins"] = lists.tensors["centroids"].new_zeros(0)
    for codec in root.every("Codec"):
        codec.arguments["declared"] = dict(manifest["config"]["user_attributes"])
        codec.arguments["marks"] = {}
        codec.arguments |= {"former_ids": None, "prompt": None, "searchable": True}
    for encoder in root.every("ConstraintEncoder"):
        encoder.arguments |= {"kinds": {}, "slots": {}, "bounds": [], "levels": {}}
    for features in root.every("UserFeatures"):
        features.arguments["kinds"] = {}
    for targeting in root.every("Targeting"):
        targeting.tensors["circles"] = targeting.tensors["postings"].new_zeros(5, 0)
    for bloom in root.every("BloomIndex"):
        bloom.arguments |= {"columns": len(bloom.tensors["cells"]), "has_points": False}
    for compiler in root.every("FilterCompiler"):  # `trimming.py` indexes any points
        old = compiler.tensors["columns"]
        rows = [[*row, index, -1, 0] for index, row in enumerate(old.tolist())]
        compiler.arguments |= {"kinds": {}, "texts": list(OWNERS)}  # no other column's type was kept
        compiler.tensors["columns"] = old.new_tensor(rows).view(-1, 10)
    for encoder in root.every("UserEncoder"):
        encoder.tensors["feature_lists"] = encoder.tensors["start"].detach().new_zeros(0).int()
    for space in root.every("ContentSpace"):
        space.arguments |= {"revision": "", "prompt": None, "attributes": None}
        space.tensors["probe"] = space.tensors["vectors"].new_zeros(0).float()


UPGRADES = {1: Upgrade(_manifest_from_1, _layers_from_1)}  # by the version that each starts from


def upgrades_from(version: int) -> list[Upgrade]:
    return [upgrade for start, upgrade in sorted(UPGRADES.items()) if start >= version]
