import pytest
import torch

from silvergrace.indexing.trie import build_trie
from silvergrace.kernels.decode.beam_step import beam_step
from silvergrace.kernels.decode.beams import root_beams
from silvergrace.kernels.quant.int8 import Boosts
from silvergrace.kernels.select.counting import count_bits
from tests.bitmaps import bitmap_of, random_flags


def check(device, batch, count, codes, widths, dtype=torch.float32, lifted=False):
    sids = torch.stack([torch.randint(size, (count,)) for size in codes], 1)
    trie, flags = build_trie(sids).trie, random_flags(batch, count)
    ordered = sids[trie.rows.long()]
    trie, bitmap = trie.to(device), count_bits(bitmap_of(flags, device))
    beams, prefixes = root_beams(batch, device), [[()] for _ in range(batch)]
    # Subtracting lifts this large again would spoil the scores.
    table, planes = (500 + 3 * torch.randn(2, len(trie.starts))) * lifted, torch.arange(batch).int() % 2
    lifts = Boosts(table.to(device), planes.to(device)) if lifted else None
    eldest = 2
    for level, width in enumerate(widths):
        node_of = {sid: node for node, sid in enumerate(sorted({*map(tuple, sids[:, : level + 1].tolist())}), eldest)}
        eldest += len(node_of) + 1
        logits = torch.randn(batch, beams.scores.size(1), codes[level]).to(dtype)
        totals = logits.double().log_softmax(2) + beams.scores.cpu()[:, :, None]
        beams = beam_step(logits.to(device), beams, trie.nodes(), bitmap, trie.widest[level], width, None, lifts)
        for b, (scores, nodes, parents, chosen) in enumerate(zip(*(field.cpu() for field in beams))):
            held = {prefix: beam for beam, prefix in enumerate(prefixes[b])}
            reachable = {sid for sid in map(tuple, ordered[flags[b], : level + 1].tolist()) if sid[:-1] in held}
            expected = totals[b, [held[sid[:-1]] for sid in reachable], [sid[-1] for sid in reachable]]
            expected += table[b % 2, [node_of[sid] for sid in reachable]]
            alive = min(len(reachable), width)
            steered = scores[:alive] + table[b % 2, nodes[:alive]]
            torch.testing.assert_close(steered, expected.topk(alive).values.float())
            torch.testing.assert_close(scores[:alive], totals[b, parents[:alive], chosen[:alive]].float())
            prefixes[b] = [(*prefixes[b][m], code) for m, code in zip(parents[:alive].tolist(), chosen.tolist())]
            assert len(reachable.intersection(prefixes[b])) == alive
            firsts = trie.starts.cpu()[nodes[:alive]]
            assert list(map(tuple, ordered[firsts, : level + 1].tolist())) == prefixes[b]
            dead = {*zip(scores[alive:].tolist(), nodes[alive:].tolist(), parents[alive:].tolist())}
            assert dead <= {(-torch.inf, -1, 0)}


@pytest.mark.parametrize(
    ("count", "codes", "widths"),
    [(1, [1], [1]), (40, [3, 1, 5], [2, 8, 5]), (600, [2, 300], [2, 9]), (200, [1025, 3], [3, 7])],
)
def test_keeps_the_best_children_that_hold_an_eligible_item(backend, device, count, codes, widths):
    check(device, 4, count, codes, widths)


def test_lifts_choose_and_order_the_children_and_stay_out_of_their_scores(backend, device):
    check(device, 4, 300, [3, 40, 5], [2, 8, 5], lifted=True)


@pytest.mark.gpu
@pytest.mark.parametrize("lifted", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("batch", "count"), [(1, 200_000), (7, 50_000), (128, 3000)])
def test_large(backend, device, batch, count, dtype, lifted):
    check(device, batch, count, [97, 513, 30, 256], [65, 1023, 1025, 300], dtype, lifted)
