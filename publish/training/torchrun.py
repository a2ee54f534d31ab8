"""The publish command as one of torchrun's ranks. Rank 0 speaks for all, and its exit status is the run's."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from silvergrace.errors import InputError
from silvergrace.machine.devices import choose_device
from silvergrace.machine.interfaces import keep_to_interface
from silvergrace.publish.training import distributed

LONGEST_WAIT = timedelta(days=7)  # for a stage that rank 0 does alone
_ERROR_KEY = "mistake"

log = logging.getLogger("silvergrace")


@contextmanager
def joined(device: str | None) -> Iterator[str | None]:
    """Joins torchrun's ranks, and gives this rank's device. Without torchrun, or with one rank, it does nothing."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield device
        return
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:  # all on one machine
        keep_to_interface("127.0.0.1")
    shared, rank, count = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"publish/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", shared)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=LONGEST_WAIT)
    log.disabled = rank > 0
    try:
        local = _local_device(device, int(os.environ["LOCAL_RANK"]))
        with distributed.data_parallel(local):
            log.info(
                "Publishing with %d ranks, which share each training step. Rank 0 does the rest, on %s.", count, local
            )
            yield str(local)
    except (InputError, OSError, distributed.LostRankError) as error:
        lost = isinstance(error, distributed.LostRankError)
        if rank > 0:
            _exit_quietly(store, None if lost else f"rank {rank}: {error}")
        if not lost:
            raise
        if store.check([_ERROR_KEY]):
            raise InputError(store.get(_ERROR_KEY).decode()) from None
        raise SystemExit(
            f"error: another rank has stopped, so nothing was published. Run the command again to resume. ({error})"
        ) from None
    # torchrun may end a job when one machine's ranks have left. By now, losing one no longer matters.
    with suppress(RuntimeError):
        dist.barrier()
        dist.destroy_process_group()


def _local_device(name: str | None, local_rank: int) -> torch.device:
    if choose_device(name).type == "cpu":
        return torch.device("cpu")
    if name not in (None, "cuda"):
        raise InputError(f"--device {name}: under torchrun each rank takes its own GPU. Give --device cuda.")
    if local_rank >= (count := torch.cuda.device_count()):
        raise InputError(f"each rank needs its own GPU, and torch sees {count} here. Give --nproc-per-node {count}.")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _exit_quietly(store: dist.Store, message: str | None) -> None:
    """Leaves the message and exits. Rank 0 reads it when it misses this rank, unless it meets an error itself."""
    if message is not None:
        with suppress(RuntimeError):
            store.compare_set(_ERROR_KEY, "", message.encode(errors="backslashreplace").decode())
    os._exit(0)  # at any other status, torchrun would end rank 0 before it has said why
