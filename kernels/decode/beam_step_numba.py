"""`beam_step` in numba. It asks whether a child holds an eligible item only if its score could keep it."""

import numpy as np
import torch
from torch import Tensor

from silvergrace.kernels.decode.beams import Beams, Nodes
from silvergrace.kernels.decode.lifts import Twin
from silvergrace.kernels.quant.int8 import Boosts
from silvergrace.kernels.quant.int8_numba import NO_BOOSTS, boost_arrays
from silvergrace.kernels.runtime.numba_compiler import Arrays, array_of, arrays_of, compiled, inlined
from silvergrace.kernels.runtime.numba_threads import Team, in_parallel, team_for
from silvergrace.kernels.select.counting_numba import count_range
from silvergrace.kernels.select.top_k_numba import key_of, offer, unpack

_NO_TWIN = np.empty((0, 0), np.int32), np.empty(0, np.int32), np.empty(0, np.int16), NO_BOOSTS[0]


def best_children(
    logits: Tensor, beams: Beams, trie: Nodes, words: Tensor, width: int, lifts: Boosts | None, twin: Twin | None
) -> tuple[Beams, Tensor]:
    kinds = np.float32, np.int32, np.int64, np.int64, np.float32
    chosen = tuple(np.empty((len(logits), width), kind) for kind in kinds)
    step = tuple(map(array_of, (logits.float().log_softmax(2), beams.scores, beams.nodes, words)))
    other = twin and tuple(map(array_of, (twin.nodes, twin.trie.children, twin.trie.codes, twin.lifts.table)))
    lifting = *boost_arrays(lifts), *(other or _NO_TWIN)
    _best_children(team_for(logits.numel()), step, arrays_of(trie), lifting, chosen)
    *fields, lifted = map(torch.from_numpy, chosen)
    return Beams(*fields), lifted


@inlined
def _gather(request: int, step: Arrays, trie: Arrays, lifting: Arrays, heap: np.ndarray) -> int:
    """Gathers the keys of the best children in `heap`, and returns how many it holds."""
    log_probs, scores, nodes, words = step
    lifts, planes, twin_nodes, twin_children, twin_codes, twin_lifts = lifting
    _, beams, vocabulary = log_probs.shape
    held, plane = 0, planes[request] if len(planes) else -1
    for beam in range(beams):
        node, twin = nodes[request, beam], twin_nodes[request, beam] if len(twin_nodes) else -1
        first = trie.children[max(node, 0)]
        same, end = (twin_children[twin], twin_children[twin + 1]) if twin >= 0 else (0, 0)
        for child in range(first, trie.children[node + 1] if node >= 0 else first):
            code = trie.codes[child]
            score = log_probs[request, beam, code] + scores[request, beam]
            if plane >= 0:
                lift = lifts[plane, child]
                while same < end and twin_codes[same] < code:  # both have their children in the order of the codes
                    same += 1
                if same < end and twin_codes[same] == code:
                    lift = max(lift, twin_lifts[plane, same])
                score += lift
            key = key_of(score, beam * vocabulary + child - first)
            if held < len(heap) or key > heap[0]:
                if count_range(words[request], trie.items[child], trie.items[child + 1], 1):
                    held = offer(heap, held, key)
    return held


@in_parallel
@inlined
def _choose(request: int, step: Arrays, trie: Arrays, lifting: Arrays, chosen: Arrays) -> None:
    log_probs, beam_scores, beam_nodes, _ = step
    scores, nodes, parents, codes, lifted = chosen
    heap = parents[request]
    unpack(lifted[request], heap, _gather(request, step, trie, lifting, heap))
    for at in range(len(heap)):
        beam, place = divmod(max(heap[at], 0), log_probs.shape[2])
        child = trie.children[beam_nodes[request, beam]] + place if heap[at] >= 0 else -1
        code = trie.codes[child] if child >= 0 else 0
        nodes[request, at], parents[request, at], codes[request, at] = child, beam, code
        scores[request, at] = log_probs[request, beam, code] + beam_scores[request, beam] if child >= 0 else -np.inf


@compiled
def _best_children(team: Team, step: Arrays, trie: Arrays, lifting: Arrays, chosen: Arrays) -> None:
    _choose(team, len(chosen[0]), (step, trie, lifting, chosen))
