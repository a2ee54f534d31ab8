"""The requests that wait for the device, and the order in which they get it.

Calls take turns, a request at a time. Heavy requests wait in a lane of their own, from which a batch takes only a
slice, and the two lanes alternate. So a light request waits for one slice of a huge call, and neither lane can starve.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import msgspec

from silvergrace.serving import limits
from silvergrace.serving.rpc.channel import Channel

_ALWAYS_WHOLE = 8


class Call:
    """The requests of one HTTP call."""

    __slots__ = ("begun", "coming", "waiting")

    def __init__(self, count: int) -> None:
        self.begun, self.coming = False, count
        self.waiting: tuple[deque[Queued], ...] = deque(), deque()  # in each lane


class Queued(msgspec.Struct):
    """A request in the queue."""

    call: Call
    cost: int


Entry = TypeVar("Entry", bound=Queued)


def batch_size(waiting: int) -> int:
    """How many requests to take. A GPU pads a batch to a power of two, so the few beyond one do better to wait."""
    waiting = min(waiting, limits.BATCH)
    lower = 1 << waiting.bit_length() - 1
    return waiting if waiting <= _ALWAYS_WHOLE or 4 * waiting >= 7 * lower else lower


class _Lane:
    def __init__(self, budget: float) -> None:
        self.count, self._budget = 0, budget
        self._calls: deque[deque[Any]] = deque()  # of each call that has any waiting here, those
        self._served: list[deque[Any]] = []  # in the last round, so they go behind the calls that have come since

    def add(self, waiting: deque[Any], one: Queued) -> None:
        if not waiting:
            self._calls.append(waiting)
        waiting.append(one)
        self.count += 1

    def take(self, keep: Callable[[Entry], bool]) -> list[Entry]:
        calls, batch, left = self._calls, list[Entry](), self._budget
        self._next_round()
        size = batch_size(int(min(self.count, max(left / calls[0][0].cost, 1))))
        while self.count and len(batch) < size:
            if not calls:
                self._next_round()
            if batch and calls[0][0].cost > left:
                break
            one = (waiting := calls.popleft()).popleft()
            self.count -= 1
            if waiting:
                self._served.append(waiting)
            if keep(one):
                one.call.begun, left = True, left - one.cost
                batch.append(one)
        return batch

    def _next_round(self) -> None:
        self._calls.extend(self._served)
        self._served.clear()


class FairQueue(Generic[Entry]):
    """A worker's queue. Front ends bound its length."""

    def __init__(self) -> None:
        self._light, self._heavy = _Lane(math.inf), _Lane(limits.SLICE_COST)
        self._coming = WeakKeyDictionary[Channel, dict[float, Call]]()  # the calls that have partly arrived
        self.took_heavy = False  # last time

    def __len__(self) -> int:
        return self._light.count + self._heavy.count

    def call_of(self, channel: Channel, sent: float, count: int) -> Call:
        """The call of a request that has just arrived."""
        if count == 1:
            return Call(1)
        calls = self._coming.setdefault(channel, {})
        call = calls.pop(sent, None) or Call(count)
        call.coming -= 1
        if call.coming:
            calls[sent] = call
        return call

    def add(self, one: Entry) -> None:
        is_heavy = one.cost > limits.LIGHT_COST
        (self._heavy if is_heavy else self._light).add(one.call.waiting[is_heavy], one)

    def may_follow(self, running: int) -> bool:
        """Whether to start a batch while the last one, of `running` requests, is still on the device."""
        if self.took_heavy:  # a second slice would double the wait of whoever comes next
            return self._light.count > 0
        return self._heavy.count > 0 or self._light.count >= running  # a smaller one would waste the device

    def take(self, keep: Callable[[Entry], bool]) -> list[Entry]:
        """The next batch. A request leaves the queue without joining it unless `keep` says so."""
        self.took_heavy = self._heavy.count > 0 and not (self.took_heavy and self._light.count)
        return (self._heavy if self.took_heavy else self._light).take(keep)
