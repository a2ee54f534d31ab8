import pytest
import torch
from torch.nn import functional as F

from silvergrace.layers.generative.decoder import NORM_EPSILON, Decoder
from silvergrace.publish.training.teacher_forcing import request_logits, sequence_log_probs, window_logits
from silvergrace.publish.training.two_tower import SoftmaxLoss


@pytest.mark.parametrize("count", [1, 3])
def test_the_chunked_softmax_has_the_loss_and_gradients_of_cross_entropy(count):
    torch.manual_seed(0)
    queries, vectors = torch.randn(300, 8, requires_grad=True), torch.randn(9000, 8, requires_grad=True)
    biases, periods = torch.rand(count, 9000), torch.arange(300) % count
    targets, weights = torch.randint(9000, (300,)), torch.rand(300) / 300
    each = F.cross_entropy(queries @ vectors.T + biases[periods], targets, reduction="none")
    losses = SoftmaxLoss.apply(queries, vectors, biases, targets, periods, weights), each @ weights
    ours, plain = ([loss, *torch.autograd.grad(3 * loss, [queries, vectors])] for loss in losses)
    torch.testing.assert_close(ours, plain)


def plain_log_prob(decoder, states, last, sid):
    """One SID for one request, as the decoder's docstrings state it."""

    def norm(x):
        return F.rms_norm(x, [decoder.width], eps=NORM_EPSILON)

    def attend(*qkv, causal=False):
        heads = (x.unflatten(1, [decoder.heads, -1]).transpose(0, 1) for x in qkv)
        return F.scaled_dot_product_attention(*heads, is_causal=causal).transpose(0, 1).flatten(1)

    rows = sid + torch.tensor([0, *decoder.codes[:-1]]).cumsum(0)
    x = torch.cat([decoder.start(last)[None], decoder.tokens(rows[:-1])])
    for block in decoder.blocks:
        x = x + block.self_out(attend(*block.self_qkv(norm(x)).chunk(3, 1), causal=True))
        x = x + block.cross_out(attend(block.cross_q(norm(x)), *block.cross_kv(states).chunk(2, 1)))
        x = x + block.down(block.up(norm(x)).relu())
    slices = decoder.logits(norm(x)).split(decoder.codes, 1)
    return sum(slices[level][level].log_softmax(0)[code] for level, code in enumerate(sid))


@pytest.mark.parametrize("codes", [[5], [3, 1, 4], [2, 2, 2, 3]])
@torch.no_grad()
def test_sequence_log_probs_follow_the_decoder_and_sum_to_one(codes):
    torch.manual_seed(0)
    decoder = Decoder(codes, width=16, state_width=12, heads=2, layers=2, feed_forward=24)
    states, lengths, last = torch.randn(2, 5, 12), torch.tensor([1, 4]), torch.randn(2, 12)
    sids = torch.cartesian_prod(*map(torch.arange, codes)).view(-1, len(codes))
    scores = sequence_log_probs(decoder, states, lengths, last, sids.expand(2, -1, -1))
    plain = [[plain_log_prob(decoder, states[b, : lengths[b]], last[b], sid) for sid in sids] for b in range(2)]
    torch.testing.assert_close(scores, torch.tensor(plain))
    torch.testing.assert_close(scores.exp().sum(1), torch.ones(2))


def test_the_predictions_along_windows_are_those_of_requests_that_end_there():
    torch.manual_seed(0)
    decoder, states = Decoder([5, 4, 3], 8, 6, 2, 2, 16), torch.randn(3, 4, 6)
    places, sids = torch.tensor([0, 2, 3, 9, 4, 0, 0]), torch.randint(3, (7, 3))
    found = window_logits(decoder, states, places, torch.arange(7) < 5, sids)  # the last two are padding
    expected = request_logits(decoder, states[places // 4], places % 4 + 1, states.flatten(0, 1)[places], sids[:, None])
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one[:5], other[:5, 0])
