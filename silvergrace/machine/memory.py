"""How much of the host's memory is free."""

from pathlib import Path

import psutil

from silvergrace.errors import InputError

_ADVICE = "Use a machine with more, or fewer items or narrower vectors."
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = [  # the limit, the statistics, and the one that counts what cannot be reclaimed: versions 2 and 1
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
]


def require_memory(size: int, doing: str, advice: str = _ADVICE) -> None:
    if size > (free := free_on_host()):
        raise InputError(
            f"{doing} needs at least {gigabytes(size)} more memory, and {gigabytes(free)} is free. {advice}"
        )


def free_on_host() -> int:
    """The free bytes of memory and swap, within a container's limit."""
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    for limit, statistics, held in _CGROUP_FILES:
        try:
            counts = dict(line.split() for line in (_CGROUP / statistics).read_text().splitlines())
            free = min(free, int((_CGROUP / limit).read_text()) - int(counts[held]))
        except (OSError, KeyError, ValueError):  # no such group, or its limit is "max"
            continue
    return free


def gigabytes(size: int) -> str:
    return f"{max(size, 0) / 1e9:,.1f} GB"
