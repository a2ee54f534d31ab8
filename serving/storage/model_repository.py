"""The model files that the host may load, by name and version."""

import os
import re
import tempfile
import time
from pathlib import Path

from silvergrace.artifact import read_manifest, shards
from silvergrace.errors import InputError
from silvergrace.serving.limits import HttpError
from silvergrace.text.messages import shown

SOLE_VERSION, STATE_SUFFIX = "1", ".state"
PLACE = "<name>/<version>.pt, where both are made of ASCII letters, digits and _ . + -"

_PART = r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,127}"
_URL = re.compile(rf"({_PART})/({_PART})\.pt")
_UNROUTABLE = re.compile(r"[{}\ud800-\udfff]|\A\.\.?\Z")  # a surrogate stands for a byte that is not UTF-8


def version_order(version: str) -> list[str | int]:
    """The key that sorts versions. Digits compare as numbers, so 10 follows 9 and v1.10 follows v1.9."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", version))] + [version]


def is_name(text: str) -> bool:
    return re.fullmatch(_PART, text) is not None


def parse_url(url: str) -> tuple[str, str]:
    if not (match := _URL.fullmatch(url)):
        raise InputError(f"url: {shown(url)} is not a file of the store. Give <name>/<version>.pt.")
    return match[1], match[2]


def age_of(file: Path) -> float:
    """The seconds since a file was put in place, by its file system's clock, which need not agree with the host's."""
    try:
        with tempfile.TemporaryFile(dir=file.parent) as probe:
            now = os.fstat(probe.fileno()).st_ctime
    except OSError:  # the folder is read-only
        now = time.time()
    return max(0.0, now - file.stat().st_ctime)


class ModelRepository:
    """A folder of <name>/<version>.pt, or one model. A model is a file, or a folder of shards."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give a published model, or a folder of <name>/<version>.pt.")
        self.root = path.absolute()
        self.is_folder = path.is_dir() and not shards.is_set(path)
        self.usual_state = self.root / STATE_SUFFIX if self.is_folder else Path(f"{self.root}{STATE_SUFFIX}")
        if not self.is_folder and _UNROUTABLE.search(self.root.stem):
            raise InputError(f"a URL cannot name the model {shown(self.root.stem)}. Rename the file, as in ads.pt.")

    def versions(self) -> dict[str, list[str]]:
        """Each model's versions, highest first."""
        if not self.is_folder:
            return {self.root.stem: [SOLE_VERSION]}
        found: dict[str, list[str]] = {}
        for file in sorted(self.root.glob("*/*.pt")):
            if match := _URL.fullmatch(file.relative_to(self.root).as_posix()):
                found.setdefault(match[1], []).append(match[2])
        return {name: sorted(versions, key=version_order, reverse=True) for name, versions in found.items()}

    def strays(self) -> list[str]:
        """Files that look meant for the store, and that `versions` passes over."""
        files = [file for depth in range(3) for file in self.root.glob("*/" * depth + "*.[pP][tT]")]
        files = [file for file in files if not shards.NAME.fullmatch(file.name) or file.parent.suffix != ".pt"]
        return sorted(url for file in files if not _URL.fullmatch(url := file.relative_to(self.root).as_posix()))

    def is_set(self, name: str, version: str) -> bool:
        return self._place(name, version).is_dir()

    def file(self, name: str, version: str, rank: int = 0) -> Path:
        """A version's file, or the rank's shard if it is a set. A machine needs no other shard."""
        place = self._place(name, version)
        if place.is_dir():
            place = shards.shard_path(place, rank)
        if not self.is_folder:
            return place
        url, file = place.relative_to(self.root).as_posix(), place.resolve()
        if not file.is_relative_to(self.root.resolve()):
            raise InputError(f"{url} is a link that leads out of the store. Copy the file into it.")
        if not file.is_file():
            raise HttpError(404, f"The store has no file {url}.")
        return file

    def model_version(self, name: str, version: str) -> str:
        manifest = read_manifest(self.file(name, version))
        return ((self.is_set(name, version) and manifest.get("shard")) or manifest)["model_version"]

    def _place(self, name: str, version: str) -> Path:
        if not self.is_folder:
            if (name, version) != (self.root.stem, SOLE_VERSION):
                raise InputError("the host serves one file. To load others, start it on a folder.")
            return self.root
        parse_url(url := f"{name}/{version}.pt")
        return self.root / url
