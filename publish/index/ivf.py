"""Builds the inverted lists."""

import math

import torch
from torch import Tensor

from silvergrace.config import Index
from silvergrace.items.sids import nearest
from silvergrace.layers.ivf import InvertedLists
from silvergrace.progress import track
from silvergrace.publish.clustering.kmeans import SAMPLE_PER_CENTROID, kmeans, sample_rows

SCANNED_PER_CANDIDATE = 64  # by default
MOST_LISTS = 16_384  # by default
_CHUNK = 2**24  # elements


def build_ivf(vectors: Tensor, config: Index, seed: int, device: torch.device) -> tuple[InvertedLists, Tensor]:
    """The lists, and the order that they put the vectors in: row r is `vectors[order[r]]`."""
    count, width = vectors.shape
    wanted = config.lists or min(2 ** round(math.log2(1.3 * count**0.5)), MOST_LISTS)
    sample = sample_rows(vectors, wanted * SAMPLE_PER_CENTROID, seed).to(device, torch.float32)
    # A few very long vectors would otherwise pull a centroid to themselves, and that list would be everyone's nearest.
    norms = sample.norm(dim=1)
    limit = norms.kthvalue(max(int(0.98 * len(norms)), 1)).values
    centroids = kmeans(_clip(sample, limit), wanted, seed)
    chunks = track(vectors.split(max(_CHUNK // width, 1)), "Assigning lists")
    homes = torch.cat([nearest(_clip(chunk.to(device, torch.float32), limit), centroids) for chunk in chunks])
    return lists_of(centroids, homes, config), homes.argsort(stable=True)


def lists_of(centroids: Tensor, homes: Tensor, config: Index) -> InvertedLists:
    """`homes` [N] gives each item's centroid. A centroid without items is dropped."""
    sizes = homes.bincount(minlength=len(centroids))
    centroids, sizes = centroids[sizes > 0], sizes[sizes > 0]
    probes = min(config.probes or max(len(sizes) // 32, 8), len(sizes))
    scanned = max(len(homes) // 64, 32_768) if config.scanned is None else config.scanned
    longest = sizes.topk(probes).values
    starts = torch.nn.functional.pad(sizes.cumsum(0), [1, 0]).int()
    scanned, per_candidate = min(scanned, len(homes)), SCANNED_PER_CANDIDATE if config.scanned is None else 1
    return InvertedLists(centroids, starts, probes, scanned, per_candidate, int(longest[0]), int(longest.sum()))


def _clip(vectors: Tensor, limit: Tensor) -> Tensor:
    return vectors * (limit / vectors.norm(dim=1, keepdim=True).clamp(min=1e-30)).clamp(max=1)
