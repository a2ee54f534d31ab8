import numpy as np
import pytest
import torch

from silvergrace.indexing.trie import build_trie
from silvergrace.kernels.decode.beam_step import beam_step
from silvergrace.kernels.decode.beams import root_beams
from silvergrace.kernels.decode.joined_step import Fresh, joined_step
from silvergrace.kernels.quant.int8 import Boosts
from silvergrace.kernels.runtime.backend import running_on
from silvergrace.kernels.select.counting import count_bits
from tests.bitmaps import bitmap_of


def check(device, batch, counts, codes, widths, lifted=False):
    """Against one trie over all the items. A lift is the best boost of a node's eligible items."""
    sids = torch.stack([torch.randint(size, (sum(counts),)) for size in codes], 1)
    flags = torch.rand(batch, len(sids)) < 0.5
    flags[0], flags[1, : counts[0]] = False, False
    boosts, planes = 3 * torch.randn(flags.shape) - 99 * ~flags, torch.arange(batch, device=device).int()

    def index(part):
        trie = build_trie(sids[part]).trie
        rows = trie.rows.long()
        ordered = torch.nn.functional.pad(boosts[:, part][:, rows], [0, 1]).numpy()
        trie.lifts = torch.nn.Buffer(torch.tensor(np.maximum.reduceat(ordered, trie.starts.numpy(), 1)).contiguous())
        return (
            trie.to(device),
            count_bits(bitmap_of(flags[:, part][:, rows], device)),
            sids[part][rows],
            flags[:, part][:, rows],
        )

    whole, published, fresh = index(slice(None)), index(slice(counts[0])), index(slice(counts[0], None))
    beams = expected = root_beams(batch, device)
    nodes = beams.nodes
    of_whole, lifts = (Boosts(one[0].lifts, planes) if lifted else None for one in (whole, published))
    for level, width in enumerate(widths):
        logits = torch.randn(batch, beams.scores.size(1), codes[level], device=device)
        with running_on("torch"):
            step = whole[0].nodes(), whole[1], whole[0].widest[level], width
            expected = beam_step(logits, expected, *step, None, of_whole)
        tries = published[0].nodes(), published[1], Fresh(fresh[0].nodes(), fresh[1], nodes, fresh[0].lifts)
        beams, nodes = joined_step(logits, beams, *tries, published[0].widest[level], width, None, lifts)
        same = (beams.parents == expected.parents) & (beams.codes == expected.codes)
        compared = same | (not lifted)
        torch.testing.assert_close(beams.scores[compared], expected.scores[compared])
        # Rounding may swap two beams that all but tie.
        assert (~same).float().mean() < 0.01
        if not same.all():
            return
        for b, m in (expected.nodes[:4, :20] >= 0).nonzero().tolist():
            prefix = whole[2][whole[0].starts[expected.nodes[b, m]].item(), : level + 1]
            for node, (trie, _, ordered, eligible) in ((beams.nodes[b, m], published), (nodes[b, m], fresh)):
                assert bool(node >= 0) == bool((eligible[b] & (ordered[:, : level + 1] == prefix).all(1)).any())
                assert node < 0 or torch.equal(ordered[trie.starts[node].item(), : level + 1], prefix)
        assert torch.equal((beams.nodes >= 0) | (nodes >= 0), expected.nodes >= 0)


@pytest.mark.parametrize(
    ("counts", "codes", "widths"),
    [((1, 1), [1], [2]), ((20, 20), [3, 2, 5], [2, 8, 5]), ((200, 300), [300, 2], [3, 4])],
)
def test_equals_a_step_in_one_trie_of_both_catalogs(backend, device, counts, codes, widths):
    check(device, 3, counts, codes, widths)


def test_a_prefix_has_the_greater_of_its_lifts_in_the_two_tries(backend, device):
    check(device, 4, (30, 30), [5, 3, 4], [3, 5, 5], lifted=True)


@pytest.mark.gpu
@pytest.mark.parametrize("lifted", [False, True])
@pytest.mark.parametrize(("batch", "counts"), [(2, (100_000, 30_000)), (33, (3000, 9000))])
def test_large(backend, device, batch, counts, lifted):
    check(device, batch, counts, [97, 513, 30], [65, 1023, 1025], lifted)
