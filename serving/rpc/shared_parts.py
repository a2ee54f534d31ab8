"""Objects that several processes read, with one copy of their arrays between them.

Each `Part` is pickled once into a file that has no name and no disk, and the others get its descriptor over a socket.
The kernel frees it when the last process drops the part or ends, however it ends.
"""

import io
import itertools
import mmap
import os
import pickle
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from silvergrace.runtime.encoding.parts import Part

_NUMBER = struct.Struct("q")
_ALIGNMENT = 64


class _File:
    """One part's file: its arrays, then a pickle of its own pickle and of where they lie, then where that lies."""

    def __init__(self, number: int) -> None:
        self.number, self.descriptor, self.children = number, os.memfd_create("silvergrace-codec"), list[_File]()
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def write(self, pickled: bytes, buffers: list[pickle.PickleBuffer]) -> None:
        with open(self.descriptor, "wb", closefd=False) as file:
            spans = [(file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR), file.write(one.raw())) for one in buffers]
            file.write(pickle.dumps((pickled, spans)) + _NUMBER.pack(file.tell()))

    def with_all_below(self) -> Iterator["_File"]:
        for child in self.children:
            yield from child.with_all_below()
        yield self


def _read(descriptor: int, find: Callable[[int], Part], flags: int = 0) -> Part:
    view = memoryview(mmap.mmap(descriptor, 0, mmap.MAP_SHARED | flags, mmap.PROT_READ))
    pickled, spans = pickle.loads(view[_NUMBER.unpack(view[-_NUMBER.size :])[0] :])
    buffers = [view[start : start + size] for start, size in spans]
    return _Unpickler(pickled, buffers, find).load()


class _Pickler(pickle.Pickler):
    def __init__(self, part: Part, number_of: Callable[[Part], int]) -> None:
        self.file, self.buffers, self._part, self._number_of = (
            io.BytesIO(),
            list[pickle.PickleBuffer](),
            part,
            number_of,
        )
        super().__init__(self.file, 5, buffer_callback=self.buffers.append)

    def persistent_id(self, value: Any) -> int | None:
        return self._number_of(value) if isinstance(value, Part) and value is not self._part else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, buffers: list[memoryview], find: Callable[[int], Part]) -> None:
        super().__init__(io.BytesIO(pickled), buffers=buffers)
        self._find = find

    def persistent_load(self, number: int) -> Part:
        return self._find(number)


class PartSender:
    """The side that has the parts. Threads may share it."""

    def __init__(self) -> None:
        self._files = weakref.WeakKeyDictionary[Part, _File]()
        self._numbers, self._lock = itertools.count(), threading.RLock()

    def share(self, part: Part) -> _File:
        """Moves the arrays of a part, and of the parts in it, to shared memory, unless they are there."""
        with self._lock:
            if part not in self._files:
                self._files[part] = self._write(part)
            return self._files[part]

    def send(self, connection: socket.socket, part: Part) -> None:
        for file in dict.fromkeys(self.share(part).with_all_below()):
            send_file(connection, file.descriptor, file.number)
        connection.sendall(_NUMBER.pack(-1))

    def _write(self, part: Part) -> _File:
        file, children = _File(next(self._numbers)), dict[int, Part]()

        def number_of(child: Part) -> int:
            file.children.append(shared := self.share(child))
            children[shared.number] = child
            return shared.number

        pickler = _Pickler(part, number_of)
        pickler.dump(part)
        file.write(pickler.file.getvalue(), pickler.buffers)
        if pickler.buffers:  # so that this process keeps no copy of its own
            vars(part).update(vars(_read(file.descriptor, children.__getitem__)))
        return file


class PartReceiver:
    """The other side. It reads only the parts that it does not hold already."""

    def __init__(self) -> None:
        self._held = weakref.WeakValueDictionary[int, Part]()

    def receive(self, connection: socket.socket) -> Part:
        flags = 0 if self._held else mmap.MAP_POPULATE  # the first are the largest, and no request waits for them
        parts: dict[int, Part] = {}
        while (received := receive_file(connection))[0] >= 0:
            number, descriptor = received
            try:
                parts[number] = self._held.get(number) or _read(descriptor, parts.__getitem__, flags)
            finally:
                os.close(descriptor)
        self._held.update(parts)
        return parts.popitem()[1]


def send_file(connection: socket.socket, descriptor: int, number: int = 0) -> None:
    socket.send_fds(connection, [_NUMBER.pack(number)], [descriptor])


def receive_file(connection: socket.socket) -> tuple[int, int]:
    """The number and the descriptor that `send_file` sent. A number below 0 comes without one."""
    data, descriptors, _, _ = socket.recv_fds(connection, _NUMBER.size, 1)
    if len(data) < _NUMBER.size or ((number := _NUMBER.unpack(data)[0]) >= 0 and not descriptors):
        raise ConnectionError("no file came")
    return number, descriptors[0] if descriptors else -1
