"""Writes an artifact whole or not at all."""

import errno
import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from silvergrace.artifact.archive import FORMAT_VERSION, THREADS, seal
from silvergrace.artifact.scratch import partial_file, writing
from silvergrace.errors import InputError
from silvergrace.machine.durable import put_in_place, sync
from silvergrace.machine.torchscript import quiet_torchscript
from silvergrace.version import release

_CODE_BYTES = 4_000_000  # a generous allowance for all that is not tensors


def _checksum(tensor: Tensor) -> str:
    flat = tensor.cpu().contiguous().as_strided([tensor.numel()], [1])
    return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()


def _bytes_by_layer(tensors: dict[str, Tensor]) -> dict[str, int]:
    """The storage of each layer in the top two levels. What several share counts for the first."""
    sizes: Counter[str] = Counter()
    seen = set()
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage()
        layer = ".".join(part for part in name.split(".")[:-1][:2] if not part.isdigit())
        sizes[layer] += 0 if storage.data_ptr() in seen else storage.nbytes()
        seen.add(storage.data_ptr())
    return dict(sizes)


def _complete(
    manifest: dict[str, Any], module: nn.Module, tensors: dict[str, Tensor], digests: Iterator[str]
) -> dict[str, Any]:
    checksums = dict(zip(tensors, digests))
    # The version follows what decides the answers, and not dates or timings: the same publish gets the same one.
    shapes = [(str(tensor.dtype), list(tensor.shape)) for tensor in tensors.values()]
    settings = [
        (path, name, value)
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if not name.startswith("_") and isinstance(value, int | float | str | list | tuple | dict)
    ]
    content = repr((FORMAT_VERSION, checksums, shapes, settings))
    return {
        **manifest,
        "format_version": FORMAT_VERSION,
        "silvergrace_version": release(),
        "torch_version": str(torch.__version__),
        "model_version": hashlib.sha256(content.encode()).hexdigest()[:12],
        "checksums": checksums,
    }


def _check_space(path: Path, partial: Path, tensor_bytes: int) -> None:
    """Refuses a file that would not fit, as torch aborts the process when a write fails under it."""
    needed = tensor_bytes + _CODE_BYTES
    disk = shutil.disk_usage(path.parent)
    if disk.total and disk.free < needed:  # some network file systems report no size at all
        raise InputError(
            f"{path} needs {needed / 1e6:,.0f} MB, and its disk has {disk.free / 1e6:,.0f} MB free. "
            "Make room, or write to another folder."
        )
    try:
        with partial.open("wb") as file:
            file.truncate(needed)  # a hole, which meets the process's limit and the file system's, and takes no room
    except OSError as error:
        if error.errno == errno.EFBIG:
            raise InputError(
                f"{path} needs {needed / 1e6:,.0f} MB, which is over the limit on a file's size. "
                "Raise it with `ulimit -f`, write to another file system, or split the catalog with --shards."
            ) from None
        raise


def write(
    module: nn.Module, manifest: dict[str, Any], path: str | Path, verify: Callable[[Path], None]
) -> dict[str, Any]:
    """Puts `module` in eval mode and saves it, scripted. Returns the manifest as the file has it.

    `verify` gets the finished file under a temporary name. Unless it returns, whatever is at `path` stays as it is.
    """
    path = Path(path)
    if os.path.exists(path) and not path.is_file():
        raise InputError(f"{path} is not a regular file. Give a file's name, such as model.pt.")
    tensors = module.eval().state_dict()
    sizes = {**manifest.get("sizes", {}), "bytes": _bytes_by_layer(tensors)}
    with partial_file(path) as partial, ThreadPoolExecutor(THREADS) as pool:
        digests = pool.map(_checksum, tensors.values())  # which go on while torch scripts and saves
        with quiet_torchscript():
            scripted = torch.jit.script(module)
        with writing(path), quiet_torchscript():
            _check_space(path, partial, sum(sizes["bytes"].values()))
            scripted._c.save(os.fsencode(partial))  # torch.jit.save wants UTF-8
            text = json.dumps(_complete(manifest | {"sizes": sizes}, module, tensors, digests), indent=1)
            seal(partial, text)
        synced = pool.submit(sync, partial)  # the disk works during the check
        verify(partial)
        with writing(path):
            synced.result()
            put_in_place(partial, path)
    return json.loads(text)
