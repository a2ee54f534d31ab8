"""How soon a pause has reached every replica."""

import json
import time
from collections.abc import Sequence

import numpy as np

from benchmarks.loopback import call
from benchmarks.report import Rows, require


def time_pauses(ports: Sequence[tuple[int, int]], request: bytes, count: int) -> Rows:
    """Pauses the request's first ad through each host in turn. `ports` are each one's for inference and management.

    A pause has reached them at its 200 if that lists none as behind, and otherwise when the last leaves the ad out.
    """

    def serving() -> list[bool]:
        return [ad in json.loads(call(port, "/predictions/ads", request)[1])["ids"] for port, _ in ports]

    def change(action: str, port: int, expected: bool) -> tuple[float, bool]:
        began = time.perf_counter()
        behind = json.loads(call(port, f"/catalog/ads/{action}", json.dumps({"item_ids": [ad]}).encode())[1])["behind"]
        while behind and set(serving()) != {expected} and time.perf_counter() < began + 60:
            pass
        return 1000 * (time.perf_counter() - began), set(serving()) == {expected}

    ad, changes = json.loads(call(ports[0][0], "/predictions/ads", request)[1])["ids"][0], []
    for turn in range(count):
        changes.append(change("pause", ports[turn % len(ports)][1], False))
        changes.append(change("resume", ports[(turn + 1) % len(ports)][1], True))
    times, agreed = zip(*changes)
    require(all(agreed), f"each of {len(ports)} hosts left the ad out after every pause, and had it after every resume")
    return dict(zip(("pause_p50_ms", "pause_p99_ms", "pause_worst_ms"), np.percentile(times[::2], [50, 99, 100])))
