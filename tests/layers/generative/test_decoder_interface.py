"""The contract of `StepDecoder`, for every implementation: its methods alone, and then under the real beam search."""

import io
import itertools

import pytest
import torch
from torch import Tensor, nn
from torch.export import Dim

from silvergrace.indexing.trie import build_trie
from silvergrace.kernels.decode.beams import root_beams
from silvergrace.kernels.runtime.branches import Recorder, recording
from silvergrace.kernels.select.counting import count_bits
from silvergrace.layers.generative.beam_search import BeamSearch
from silvergrace.layers.generative.decoder_interface import Prompt
from tests.bitmaps import bitmap_of
from tests.end_to_end.decoders import best_prefixes, random_sids
from tests.layers.generative.decoders import EXPORTED, IMPLEMENTATIONS

CODES, BEAMS = [4, 3, 5], [1, 3, 7]  # at each step
SIDS = random_sids(CODES, 30)
WIDTHS, STEPWISE, VERIFIED = [2, 3, 6], [0, 0, 0], [8, 10, 0]
COUNTS = [30, 8, 2, 0, 14]  # of the first SIDs, which a request may be shown. They reach every branch.


@pytest.fixture(params=IMPLEMENTATIONS)
def case(request):
    torch.manual_seed(0)
    return IMPLEMENTATIONS[request.param](CODES)


def random_prompt(case, lengths=(5, 1, 3)):
    return Prompt(case.random_inputs(len(lengths), 5), torch.tensor(lengths), case.random_last(len(lengths)))


def random_steps(batch=3):
    """The parents and the codes of each step. Some beams share a parent, and some have no child."""
    root = root_beams(batch, torch.device("cpu"))
    parents = [torch.randint(before, (batch, beams)) for before, beams in itertools.pairwise(BEAMS)]
    codes = [torch.randint(count, (batch, beams)) for count, beams in zip(CODES, BEAMS[1:])]
    return [root.parents, *parents], [root.codes, *codes]


def stepped(decoder, prompt, parents, codes):
    """Each step's logits, and the state after the last."""
    state, found = decoder.prefill(prompt, sum(BEAMS[1:])), []
    for step in zip(parents, codes):
        logits, state = decoder.step(state, *step)
        found.append(logits)
    return found, state


def assert_close(case, found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=case.tolerance)


def test_steps_give_the_log_probabilities_of_whole_sids(case):
    prompt, (parents, codes) = random_prompt(case), random_steps()
    found, _ = stepped(case.decoder, prompt, parents, codes)
    assert [logits.shape[:2] for logits in found] == [(3, beams) for beams in BEAMS]
    requests, sids, total = torch.arange(3)[:, None], torch.zeros(3, 1, 0, dtype=torch.int64), torch.zeros(3, 1)
    last = torch.cartesian_prod(torch.arange(BEAMS[-1]), torch.arange(CODES[-1])).T[:, None].expand(-1, 3, -1)
    for logits, parent, code in zip(found, [*parents[1:], last[0]], [*codes[1:], last[1]]):
        total = total[requests, parent] + logits.float().log_softmax(2)[requests, parent, code]
        sids = torch.cat([sids[requests, parent], code[:, :, None]], 2)
    assert_close(case, total, case.log_probs(prompt, sids).sum(2))


def test_neither_padding_nor_other_requests_change_a_request(case):
    prompt, (parents, codes) = random_prompt(case), random_steps()
    together, _ = stepped(case.decoder, prompt, parents, codes)
    unpadded = Prompt(prompt.inputs[2:, :3], prompt.lengths[2:], prompt.last[2:])
    alone, _ = stepped(case.decoder, unpadded, [one[2:] for one in parents], [one[2:] for one in codes])
    assert_close(case, alone, [logits[2:] for logits in together])


@pytest.mark.parametrize("level", range(len(CODES)))
def test_verifying_equals_stepping_and_leaves_the_state_usable(case, level):
    prompt, (parents, codes) = random_prompt(case), random_steps()
    expected, _ = stepped(case.decoder, prompt, parents, codes)
    state = case.decoder.prefill(prompt, sum(BEAMS))
    for step in zip(parents[:level], codes):
        _, state = case.decoder.step(state, *step)
    others = [one[level:] for one in random_steps()]
    case.decoder.verify(state, *others)
    case.decoder.step(state, others[0][0], others[1][0])
    assert_close(case, case.decoder.verify(state, parents[level:], codes[level:]), expected[level:])
    assert_close(case, case.decoder.step(state, parents[level], codes[level])[0], expected[level])


class Search(BeamSearch, nn.Module):
    def forward(self, inputs: Tensor, lengths: Tensor, last: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        beams = self.search(Prompt(inputs, lengths, last), count_bits(words))[-1]
        return beams.scores, beams.nodes


def check_search(case, tree_items, convert=lambda search, example: search, counts=COUNTS, device="cpu"):
    sids, prompt = torch.tensor(SIDS), random_prompt(case, [5, 1, 3, 2, 4][: len(counts)])
    trie, totals = build_trie(sids).trie, case.log_probs(prompt, sids.expand(len(counts), -1, -1)).cumsum(2)
    rows, starts = trie.rows, trie.starts
    arguments = [one.to(device) for one in (*prompt, bitmap_of(rows < torch.tensor(counts)[:, None], "cpu"))]
    search = convert(Search(case.decoder, trie, WIDTHS, tree_items).to(device), [one[:2] for one in arguments])
    for count, total, scores, nodes in zip(counts, totals, *(one.cpu() for one in search(*arguments))):
        prefixes = {sid[:depth]: one for sid, row in zip(SIDS, total.tolist()) for depth, one in enumerate(row, 1)}
        expected = best_prefixes(prefixes.get, SIDS[:count], WIDTHS, tree_items[:-1])
        found = rows[starts[nodes[nodes >= 0]]]
        assert (found < count).all()
        assert_close(case, scores[nodes >= 0], total[found, -1])
        assert_close(case, scores[nodes >= 0], torch.tensor([prefixes[sid] for sid in expected]))


@pytest.mark.parametrize("tree_items", [STEPWISE, VERIFIED], ids=["stepwise", "verified"])
def test_the_beam_search_finds_the_likeliest_eligible_sids(case, backend, interpreted, device, tree_items):
    if interpreted and case.bfloat16:
        pytest.skip("needs a CUDA device, as Triton's interpreter has no bfloat16 arithmetic")
    if interpreted and tree_items is VERIFIED and not case.one_pass:
        pytest.skip("needs a CUDA device, as the interpreter would only repeat the steps, slowly")
    check_search(case, tree_items, device=device, counts=COUNTS[: 2 if interpreted else None])


def test_the_search_is_the_same_when_every_branch_runs_as_in_a_capture(case):
    with recording(Recorder()):
        check_search(case, VERIFIED)


def test_the_search_is_scripted_and_saved(case):
    def scripted(search, example):
        return torch.jit.load(io.BytesIO(torch.jit.script(search).save_to_buffer()))

    check_search(case, VERIFIED, scripted)


@pytest.mark.slow
@pytest.mark.parametrize("case", EXPORTED, indirect=True)
def test_the_search_is_exported_for_any_number_of_requests(case):
    def exported(search, example):
        shapes = [{0: Dim("requests", min=1, max=32)}] * len(example)
        for layer in search.modules():
            if hasattr(layer, "gemv_rows"):
                layer.gemv_rows = 0  # as every export does, since that choice depends on the batch
        return torch.export.export(search, tuple(example), dynamic_shapes=shapes, strict=False).module()

    check_search(case, STEPWISE, exported)
