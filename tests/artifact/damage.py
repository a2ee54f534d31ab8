"""Ways to spoil a published file, in place."""

import json
import zipfile

import torch


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_a_bit_of_a_tensor(path):
    with zipfile.ZipFile(path) as archive:
        tensor = archive.read(max((i for i in archive.infolist() if "/data/" in i.filename), key=lambda i: i.file_size))
    content = bytearray(path.read_bytes())
    content[content.index(tensor) + len(tensor) // 2] ^= 1
    path.write_bytes(content)


def raise_the_format_version(path):
    extra = {"manifest.json": ""}
    module = torch.jit.load(path, _extra_files=extra)
    manifest = json.loads(extra["manifest.json"]) | {"format_version": 999}
    torch.jit.save(module, path, _extra_files={"manifest.json": json.dumps(manifest)})
