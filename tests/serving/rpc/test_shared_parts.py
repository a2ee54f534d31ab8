import os
import socket
from pathlib import Path

import numpy as np

from silvergrace.runtime.encoding.parts import Cache, Part
from silvergrace.serving.rpc.shared_parts import PartReceiver, PartSender


class Holder(Part):
    def __init__(self, *held):
        self.held = held


def count_files():
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return sum("silvergrace-codec" in text for text in [*links, *Path("/proc/self/maps").read_text().splitlines()])


def test_a_part_is_sent_once_as_one_copy_and_is_freed_with_its_last_holder():
    before, sender, receiver = count_files(), PartSender(), PartReceiver()

    def transfer(part):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            sender.send(ours, part)
            return receiver.receive(theirs)

    cache = Cache(2)
    cache.keep("a", 1)
    table = Holder(np.arange(3, dtype=np.int8), np.arange(9.0), np.empty(0))
    first, second = transfer(Holder(table, table, cache)), transfer(Holder("next", table))
    assert first.held[0] is first.held[1] is second.held[1] is not table
    assert first.held[2] == {}
    arrays = second.held[1].held
    assert [array.tolist() for array in arrays] == [[0, 1, 2], list(range(9)), []]
    assert all(array.flags.aligned and not array.flags.writeable for array in arrays)

    os.pwrite(sender.share(table).descriptor, b"\7", 0)
    assert arrays[0][0] == table.held[0][0] == 7
    assert count_files() > before
    del table, first, second, arrays
    assert count_files() == before
