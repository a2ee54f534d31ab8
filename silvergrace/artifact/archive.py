"""The artifact as a zip file: its manifest and its seal. Nothing here needs torch.

torch.jit.load accepts a flipped bit in silence, and zip's own checksums leave out its headers and padding. So the
archive's comment, which torch ignores, ends in a digest of every byte before it. That finds damage; it is no signature.
"""

import hashlib
import json
import os
import re
import struct
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from silvergrace.artifact.upgrades import upgrades_from
from silvergrace.errors import InputError
from silvergrace.machine.progress import track

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
THREADS = min(16, os.cpu_count() or 1)
SLOW_BYTES = 200_000_000  # a file of this size is read under a progress bar

_LABEL = b"silvergrace sha256 "
_DIGEST_BYTES = 64
_BLOCK_BYTES = 16 << 20
_READ_BYTES = 1 << 20  # small enough to be hashed while it is still in the cache
# What zipfile, zlib and json raise, according to which byte is wrong.
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, OverflowError, RuntimeError, ValueError, struct.error)


def _digest(file: BinaryIO, size: int, doing: str) -> bytes:
    """The SHA-256 of the SHA-256s of the blocks in the first `size` bytes, so that threads can share the work."""

    def block(start: int) -> bytes:
        digest = hashlib.sha256()
        for at in range(start, min(start + _BLOCK_BYTES, size), _READ_BYTES):
            digest.update(os.pread(file.fileno(), min(_READ_BYTES, size - at), at))
        return digest.digest()

    with ThreadPoolExecutor(THREADS) as pool:
        digests = pool.map(block, starts := range(0, size, _BLOCK_BYTES))
        if size >= SLOW_BYTES:
            digests = track(digests, doing, len(starts))
        return hashlib.sha256(b"".join(digests)).hexdigest().encode()


def seal(path: Path, manifest: str) -> None:
    """Finishes a file that torch has just saved, or gives a sealed one another manifest."""
    with zipfile.ZipFile(path, "a") as archive:
        name = f"{archive.namelist()[0].partition('/')[0]}/extra/{MANIFEST}"
        # Debug records hold the paths of the source files on the publishing machine, and torch needs none.
        _drop(archive, [one for one in archive.filelist if one.filename.endswith(".debug_pkl") or one.filename == name])
        archive.writestr(zipfile.ZipInfo(name), manifest)
        archive.comment = _LABEL + bytes(_DIGEST_BYTES)
    with path.open("r+b") as file:
        file.write(_digest(file, file.seek(-_DIGEST_BYTES, os.SEEK_END), "Sealing the file"))


def _drop(archive: zipfile.ZipFile, records: list[zipfile.ZipInfo]) -> None:
    """Removes records from an archive. They lie after the tensors, so only a short tail is written again."""
    cut = min((record.header_offset for record in records), default=archive.start_dir)
    tail = [record for record in archive.filelist if record.header_offset >= cut]
    kept = [(record, archive.read(record)) for record in tail if record not in records]
    for record in tail:
        archive.filelist.remove(archive.NameToInfo.pop(record.filename))
    archive.start_dir = cut
    for record, data in kept:
        archive.writestr(zipfile.ZipInfo(record.filename), data, record.compress_type)


def _damaged(path: str | Path, sign: str) -> InputError:
    return InputError(f"{path} is damaged: {sign}. Copy it again from its source, or publish it again.")


def _foreign(path: str | Path) -> InputError:
    return InputError(f"{path} is not a silvergrace artifact. Give the file that `silvergrace publish --out` wrote.")


def _open(path: str | Path) -> BinaryIO:
    try:
        return open(path, "rb")
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path, or make it with `silvergrace publish`.") from None
    except OSError as error:
        if shards := sorted(Path(path).glob("shard-*.pt")):
            raise InputError(
                f"{path} is a set of shards, and this takes one file. Serve the set with `torchrun --nproc-per-node "
                f"{len(shards)} --master-port 29500 -m silvergrace serve {path}`, give one shard such as {shards[0]}, "
                f"or join them into one file with `silvergrace publish --items FILE --from {path}`."
            ) from None
        raise InputError(f"{path} cannot be read: {error.strerror}. Give the path of a published file.") from None


def _manifest(file: BinaryIO, path: str | Path) -> dict[str, Any]:
    """The manifest, with the keys of the present format and the file's own `format_version`."""
    zipped = file.read(4) == b"PK\x03\x04"
    file.seek(max(0, os.fstat(file.fileno()).st_size - len(_LABEL) - _DIGEST_BYTES))
    sealed = file.read().startswith(_LABEL)
    if not zipped and not sealed:
        raise _foreign(path)
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name for name in archive.namelist() if re.fullmatch(f"[^/]*/extra/{MANIFEST}", name)]
            manifest = json.loads(archive.read(names[0])) if names else None
    except _UNREADABLE:
        raise _damaged(path, "its archive is corrupt" if sealed else "it is truncated") from None
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if manifest is None or not isinstance(version, int) or version < 1:
        raise _damaged(path, "its manifest is missing") if sealed else _foreign(path)
    # Before the seal, which a later format may make differently.
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, which is newer than the {FORMAT_VERSION} that this silvergrace "
            "reads. Upgrade silvergrace, or publish it again with this version."
        )
    if not sealed:
        raise _damaged(path, "its checksum is missing, so it was truncated or rewritten")
    for upgrade in upgrades_from(version):
        upgrade.manifest(manifest)
    return manifest


def read_manifest(path: str | Path) -> dict[str, Any]:
    """The manifest, quickly at any size. It reads no tensor, so only `check` notices a damaged one."""
    with _open(path) as file:
        return _manifest(file, path)


def check(path: str | Path) -> dict[str, Any]:
    """The manifest, once every byte of the file has been held to the seal."""
    with _open(path) as file:
        manifest = _manifest(file, path)
        size = file.seek(-_DIGEST_BYTES, os.SEEK_END)
        if file.read() != _digest(file, size, "Checking the file"):
            raise _damaged(path, "its checksum does not match")
        return manifest
