"""Chooses the basis in which a catalog is quantised, by trying a few on a sample. Most catalogs need none.

The queries are not known at publish. So each basis is judged on several kinds of them, and is fitted with medians and
clipped rows, which a few odd items cannot move.

A basis centres the items, and scales or whitens them. A request gives its query the inverse change, so the kernels do
the same work. Where some vectors are over twice as long as the median, the index also clusters each octave of lengths
by itself, and a wide list of long vectors is read early.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from silvergrace.kernels.quant.int8 import quantize
from silvergrace.layers.ann.basis import Basis
from silvergrace.publish.clustering.kmeans import sample_rows

SAMPLE = 16_384
QUERIES = 128  # of each kind
BEST = 16  # the k of the sample's recall
ENOUGH = 0.88  # of that recall, before any rescoring, for the vectors to stay as they are
WIDEST_WHITENED = 2048  # the matrices grow with the square of the width, and so does a request's work on them
GAINS = (1, 4, 16, 64)
_RARE = 0.05  # of the items
_REACH, _MAGNIFIED_REACH = 8, 256  # spreads, within which a rare value should stay
# The least spread that whitening magnifies, over the typical one. Below the first lies the rounding of float32. The
# second is for trained models, whose former and upserted items pass through the basis and may be unlike the rest.
_THINNEST, _THINNEST_TRAINED = 1e-4, 1e-2
_NORMAL_TAILS = 4.9  # `_tails` of a normal distribution. A uniform one has 2, and a flag 1.
_CHUNK = 2**24  # elements


class FittedBasis(NamedTuple):
    """A basis that suits the catalog, and how to cluster in it."""

    basis: Basis
    emphasis: Tensor  # [D]: how much each of its coordinates counts when the items are clustered


class _Spread(NamedTuple):
    """How the items lie about their centre, in float64."""

    centre: Tensor
    spreads: Tensor
    rare: Tensor  # bool: the coordinates that are the same in all items, or in nearly all
    boosts: Tensor  # how many times its spread each coordinate may count in a score
    whitening: Tensor | None  # of the scaled coordinates. Its first axes are those that count most,
    lengths: Tensor  # and this is how much, over the median


def choose_basis(vectors: Tensor, trained: bool, seed: int, device: torch.device) -> FittedBasis | None:
    """The best basis, or None where the vectors do well as they are. A `trained` model's queries are like its items."""
    width, draw = vectors.size(1), torch.Generator().manual_seed(seed)
    sample = sample_rows(vectors, min(SAMPLE, 2 * _CHUNK // width), seed).to(device, torch.float32)
    sample = sample.unique(dim=0)  # copies tie, and so would hide coarse codes from the trial
    thinnest = _THINNEST_TRAINED if trained else _THINNEST
    alike = vectors[torch.randint(len(vectors), [QUERIES], generator=draw)].to(device, torch.float64)
    kinds = (
        [alike]
        if trained
        else [alike, *_unlike(_measure(sample, lambda: [sample], draw, thinnest, magnify=True), draw)]
    )
    trial = _Trial(sample, kinds)
    plain = trial.misses(None)
    if float(plain.max()) <= 1 - ENOUGH:
        return None

    def everything() -> Iterator[Tensor]:
        return (chunk.to(device, torch.float32) for chunk in vectors.split(max(_CHUNK // width, 1)))

    # By squares, as rescoring makes up for a small loss and not for a large one.
    best, least = None, 0.8 * float(plain.square().sum())
    for magnify in (False, True):
        for fitted in _candidates(_measure(sample, everything, draw, thinnest, magnify), sample):
            if (loss := float(trial.misses(fitted.basis).square().sum())) < least:
                best, least = fitted, loss - 0.001  # a later one is more extreme, and must be better than by chance
        if least < (1 - ENOUGH) ** 2:
            break
    return best


class _Trial:
    """Searches of the sample, with their exact answers."""

    def __init__(self, sample: Tensor, kinds: list[Tensor]) -> None:
        self._sample, self._kinds, self._best = sample, len(kinds), min(BEST, math.ceil(len(sample) / 8))
        self._queries = torch.nn.functional.normalize(torch.cat(kinds), eps=1e-300).float()
        exact = self._queries.double() @ (sample.double() - sample.median(0).values).T
        self._right = exact >= exact.topk(self._best).values[:, -1:]

    def misses(self, basis: Basis | None) -> Tensor:
        """The share of each kind of query's best items that are not the best by Int8 score."""
        items = quantize(self._sample if basis is None else basis.items(self._sample - basis.centre))
        queries = quantize(self._queries if basis is None else basis.queries(self._queries))
        found = (queries.codes.float() @ items.codes.float().T * items.scales).topk(self._best).indices
        return 1 - self._right.gather(1, found).view(self._kinds, -1).float().mean(1)


def _unlike(spread: _Spread, draw: torch.Generator) -> list[Tensor]:
    """Queries with coordinates of one size, queries that are large wherever the items vary little, and boosted."""
    even, noise = torch.randn(2, QUERIES, len(spread.centre), generator=draw).to(spread.centre)
    noise = noise if spread.whitening is None else noise @ spread.whitening.T
    inverse = torch.where(spread.rare, 1000 * even / _typical(spread.spreads), noise / spread.spreads)
    return [even, inverse] + ([inverse * (spread.boosts > 1) * 500 + inverse] if spread.boosts.max() > 1 else [])


def _candidates(spread: _Spread, sample: Tensor) -> Iterator[FittedBasis]:
    """The bases to try: scaled or whitened, each with several gains.

    An axis that dominates the scores needs finer steps than the others. A gain makes it the largest coordinate of
    the items that lead on it, and a vector's largest coordinate is held exactly, by its scale.
    """
    centre, spreads, none = spread.centre.float(), spread.spreads.float(), spread.centre.new_empty(0, 0).float()
    for whitened in (False, True) if spread.whitening is not None else (False,):
        lengths = spread.lengths if whitened else _leading(spread.spreads * spread.boosts)
        top = float(lengths.max())
        for gain in [gain for gain in GAINS if gain == 1 or gain / 2 < top]:
            gains = (lengths * min(gain / top, 1)).clamp(min=1)
            if whitened and spread.whitening is not None:
                whitening = spread.whitening * gains
                mixing = (matrix.float().contiguous() for matrix in (whitening, torch.linalg.inv(whitening).T))
                basis = Basis(centre, spreads, *mixing)
            else:
                basis = Basis(centre, spreads / gains.float(), none, none.clone())
            yield FittedBasis(basis, (_emphasis(basis.items(sample - centre), lengths) / gains).float())


def _emphasis(items: Tensor, lengths: Tensor) -> Tensor:
    """Each axis's weight in clustering. Only some queries follow a dominant axis, so lists must divide the rest too.

    With normal tails, 3 sets its leaders apart, or 2 where several axes add up. An axis without tails, such as a flag,
    needs more, and gets it if few others do.
    """
    count = max(int((lengths > 1).sum()), 1)
    least = 3.0 if count < 3 else 2.0
    wanted = (least * (_NORMAL_TAILS / _tails(items)) ** 2).nan_to_num(least)
    return torch.minimum(lengths, wanted.clamp(least, max(16 / count, least)))


def _measure(
    sample: Tensor, chunks: Callable[[], Iterable[Tensor]], draw: torch.Generator, thinnest: float, magnify: bool
) -> _Spread:
    """Measures the sample's spread. `chunks` gives all the items that the result must suit.

    A coordinate may be the same in all but a few items. To `magnify` it makes those items coarse, and lets a query
    be huge there.
    """
    centre = sample.median(0).values
    spreads = _sizes(sample - centre)
    # Where lengths differ by orders of magnitude, an offset that is small beside the spread swamps the short vectors.
    sparing = centre * (centre.abs() > 2 * spreads)
    centre = min(centre, sparing, key=lambda one: _mean_log_length(_divide(sample - one, spreads)))
    rare, reach = (sample != centre).float().mean(0) < _RARE, _MAGNIFIED_REACH if magnify else _REACH
    few = _if_few(rare) | (sample == centre).all(0)
    spreads = _sizes(sample - centre).masked_fill(few & magnify, 0)
    spreads = _widened(spreads, (chunk - centre for chunk in chunks()), reach)
    # A query may be huge on any coordinate. Where that has no tails, many items all but tie on it, and the rest of the
    # query must still order them. So it is treated as dominant.
    blunt = _if_few((_tails(sample - centre) < _NORMAL_TAILS / 2) & ~rare)
    boosts = (GAINS[-1] * _typical(spreads) / spreads).clamp(min=1).where(blunt, 1).double()
    if len(centre) > min(WIDEST_WHITENED, len(sample) // 2):
        return _Spread(centre.double(), spreads.double(), few, boosts, None, torch.ones_like(boosts))

    scaled = _divide(sample - centre, spreads).double()
    lengths = scaled.norm(dim=1, keepdim=True)
    weights = (lengths.quantile(0.9) / lengths).nan_to_num(1).clamp(max=1)
    mean = (scaled * weights**2).sum(0) / (weights**2).sum().clamp(min=1)
    scaled = (scaled - mean) * weights
    variances, axes = torch.linalg.eigh(scaled.T @ scaled / len(scaled))
    # The medians miss the plane that the items lie in by a little, which matters where they are thin.
    along = mean @ axes
    centre = (centre + axes @ (along * (along**2 > variances)) * spreads).float()
    sizes = variances.clamp(min=thinnest**2 * _typical(variances)).sqrt().float()
    turned = (_divide(chunk - centre, spreads) @ axes.float() for chunk in chunks())
    whitening = axes / _widened(sizes, turned, reach).double()

    # Any rotation keeps the items white. This one gives each dominant direction an axis, and spreads the others evenly,
    # so that no query has one coordinate far above its rest.
    principal, lengths, _ = torch.linalg.svd(torch.linalg.inv(whitening) * spreads * boosts)
    lengths = _leading(lengths)
    first = int((lengths > 1).sum())
    rest = len(centre) - first
    rotation = torch.linalg.qr(torch.randn(rest, rest, generator=draw).to(principal)).Q
    principal[:, first:] = principal[:, first:] @ rotation
    return _Spread(centre.double(), spreads.double(), few, boosts, whitening @ principal, lengths)


def _if_few(chosen: Tensor) -> Tensor:
    """The chosen coordinates if they are few, and else none, as only a few can be favoured."""
    return chosen & (chosen.sum() <= len(chosen) / 8)


def _tails(centred: Tensor) -> Tensor:
    """Each coordinate's largest values but for a few, over its median. It is NaN for one that is nearly always 0."""
    reach = centred.abs().topk(len(centred) // 1000 + 1, 0).values[-1]
    return reach.where(reach > 0, math.nan) / _sizes(centred)


def _sizes(centred: Tensor) -> Tensor:
    """The median size of each coordinate's values, but for zeros, so that a sparse one does not look small."""
    return centred.abs().masked_fill(centred == 0, math.nan).nanmedian(0).values.nan_to_num(0)


def _widened(sizes: Tensor, chunks: Iterable[Tensor], reach: int) -> Tensor:
    """The sizes, raised where magnifying a small coordinate would let an item's rare value drown its others."""
    peaks, typical = torch.zeros_like(sizes), _typical(sizes)
    for chunk in chunks:
        magnitudes = chunk.abs()
        lengths = _divide(magnitudes, sizes).median(1, keepdim=True).values.clamp(min=1)
        peaks = torch.maximum(peaks, (magnitudes / lengths).amax(0))
    return torch.maximum(sizes, (peaks / reach).clamp(max=typical))


def _leading(sizes: Tensor) -> Tensor:
    """The largest eighth over the typical size, where they are well above it, and 1 for the others."""
    ratios = sizes / _typical(sizes)
    least = ratios.topk(math.ceil(len(sizes) / 8)).values[-1].clamp(min=2)
    return ratios.where(ratios >= least, 1)


def _typical(sizes: Tensor) -> Tensor:
    return sizes.where(sizes > 0, math.nan).nanmedian().nan_to_num(1)


def _divide(centred: Tensor, spreads: Tensor) -> Tensor:
    return centred / spreads.where(spreads > 0, math.inf)


def _mean_log_length(rows: Tensor) -> float:
    return float(rows.double().norm(dim=1).clamp(min=1e-6).log().mean())
