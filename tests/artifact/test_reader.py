import io
import json
import os
import zipfile
from pathlib import Path

import pytest
import torch

from silvergrace import InputError, artifact
from silvergrace.artifact import reader
from silvergrace.artifact.archive import seal
from silvergrace.artifact.upgrades import UPGRADES, Upgrade
from silvergrace.indexing.strings import string_table
from tests.artifact import toys


@pytest.mark.parametrize("extra", [None, toys.Shift(torch.ones(4))])
def test_eager_and_scripted_answer_as_the_original(toy, tmp_path, device, extra):
    original, x = toys.make(extra=extra), torch.randn(3, 4)
    written = artifact.write(original, {}, tmp_path / "toy.pt", lambda partial: None)
    manifest, module = artifact.read(tmp_path / "toy.pt")
    assert manifest == written
    assert type(module) is toys.Toy
    assert not any(layer.training or isinstance(layer, torch.jit.ScriptModule) for layer in module.modules())
    assert not module(x).requires_grad
    assert torch.equal(module(x), original(x))
    torch.testing.assert_close(artifact.load_script(tmp_path / "toy.pt", device)(x.to(device)).cpu(), original(x))
    torch.testing.assert_close(torch.jit.load(tmp_path / "toy.pt")(x), original(x))


def test_a_path_need_not_be_utf8(toy, tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9") / os.fsdecode(b"Zo\xeb.pt")
    written = artifact.write(toy, {}, path, lambda partial: artifact.load_script(partial, "cpu"))
    assert artifact.read(path)[0] == written


def test_reading_leaves_the_random_state_alone(path):
    before = torch.get_rng_state()
    artifact.read(path)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("many_weights", [0, 10**9])
def test_tensors_are_not_copied(path, monkeypatch, many_weights):
    monkeypatch.setattr(reader, "_MANY_WEIGHTS", many_weights)
    manifest, root, weights = reader._read_layers(path)
    monkeypatch.setattr(reader, "_read_layers", lambda path: (manifest, root, weights))
    rebuilt = artifact.read(path)[1].state_dict()
    assert {name: rebuilt[name].data_ptr() for name in rebuilt} == {
        name: tensor.data_ptr() for name, tensor in reader._state(root).items()
    }
    assert weights == 4 * 4 + 4
    assert rebuilt["shifts.0.offset"].data_ptr() == rebuilt["shifts.1.offset"].data_ptr()


def assert_as_torch_reads(layer, scripted):
    assert layer.kind == scripted.original_name
    if layer.scripted is not None:
        assert layer.scripted.code == scripted.code
        return
    tensors = dict([*scripted._parameters.items(), *scripted._buffers.items()])
    others = {name: scripted._c.getattr(name) for name in scripted._concrete_type.get_attributes().keys() - tensors}
    assert (layer.arguments, list(layer.tensors)) == (others, list(tensors))
    assert list(layer.children) == [name for name, _ in scripted._modules.items()]
    for name, tensor in tensors.items():
        found = layer.tensors[name]
        assert (found.dtype, found.shape, found.stride()) == (tensor.dtype, tensor.shape, tensor.stride())
        torch.testing.assert_close(found.double(), tensor.double(), rtol=0, atol=0, equal_nan=True)
    for name, child in layer.children.items():
        assert_as_torch_reads(child, scripted._modules[name])


@pytest.mark.parametrize("name", ["format-1", "format-1-fp8", "format-1-int4"])
def test_the_layers_are_those_that_torch_reads(name):
    path = Path(__file__).parents[1] / "released" / f"{name}.pt"
    assert_as_torch_reads(reader._read_layers(path)[1], torch.jit.load(path))


def test_views_and_empty_tensors_are_read_as_they_were(toy, tmp_path):
    whole = torch.arange(24.0).view(4, 6)
    offsets = [whole[1:, 2], whole.T, whole[:0], torch.zeros(0, 3).bool(), whole.to(torch.float8_e4m3fn)]
    toy.shifts = torch.nn.ModuleList(map(toys.Shift, offsets))
    artifact.write(toy, {}, path := tmp_path / "toy.pt", lambda partial: None)
    assert_as_torch_reads(reader._read_layers(path)[1], torch.jit.load(path))
    shifts = artifact.read(path)[1].shifts
    shifts[0].offset.zero_()
    assert shifts[1].offset[2].tolist() == [2, 0, 0, 0]


def test_the_packages_own_layers_are_found(tmp_path):
    artifact.write(string_table(["a", "\u00e9"]), {}, tmp_path / "ids.pt", lambda partial: None)
    assert artifact.read(tmp_path / "ids.pt")[1].find(["\u00e9", "b"]) == [1, -1]


def test_a_layer_that_this_version_lacks_is_refused(path, monkeypatch):
    monkeypatch.setattr(reader, "layer_classes", lambda: {"Toy": toys.Toy, "Double": toys.Double})
    with pytest.raises(InputError, match=r"do not fit.*Shift"):
        artifact.read(path)


def test_an_earlier_format_is_upgraded_as_data(path, monkeypatch):
    """Since the file was written, a layer has been renamed and has gained an argument, and a tensor has moved."""

    class Offset(torch.nn.Module):
        def __init__(self, by, times):
            super().__init__()
            self.by, self.times = torch.nn.Buffer(by), times

        def forward(self, x):
            return x + self.by * self.times

    def upgrade_layers(root, manifest):
        for layer in root.every("Shift"):
            layer.kind, layer.tensors = "Offset", {"by": layer.tensors["offset"] / 2}
            layer.arguments["times"] = manifest["times"]

    x = torch.randn(3, 4)
    expected = artifact.read(path)[1](x)
    seal(path, json.dumps(artifact.read_manifest(path) | {"format_version": 1}))
    monkeypatch.setitem(UPGRADES, 1, Upgrade(lambda manifest: manifest.update(times=2), upgrade_layers))
    monkeypatch.setattr(reader, "layer_classes", lambda: {"Toy": toys.Toy, "Double": toys.Double, "Offset": Offset})
    manifest, module = artifact.read(path)
    assert (manifest["format_version"], manifest["times"]) == (1, 2)
    assert torch.equal(module(x), expected)


def test_code_that_only_another_torch_loads_is_refused_where_it_is_needed(toy, path):
    manifest = artifact.read_manifest(path) | {"torch_version": "9.0"}
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"torch.mul(", b"torch.future_mul("))
    seal(path, json.dumps(manifest))
    with pytest.raises(InputError, match=r"published with torch 9\.0.*future_mul.*Install"):
        artifact.load_script(path, "cpu")
    assert torch.equal(artifact.read(path)[1](x := torch.randn(3, 4)), toy(x))


def test_a_file_replaced_during_the_read_is_read_whole(path, monkeypatch):
    newer = path.with_name("newer.pt")
    expected = artifact.write(toys.make(0.2), {}, newer, lambda partial: None)

    def check_and_replace(path):
        manifest = artifact.check(path)
        if newer.exists():
            newer.replace(path)
        return manifest

    monkeypatch.setattr(reader, "check", check_and_replace)
    manifest, module = artifact.read(path)
    assert (manifest, module.scales) == (expected, {"x": [0.2]})
