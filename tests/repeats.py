"""Spares the work that TorchScript would repeat in each of the tests' hundreds of publishes."""

import functools

import torch

from silvergrace import artifact
from silvergrace.layers.retriever import Retriever
from silvergrace.publish.output import writing


def read_each_class_once():
    """TorchScript parses a method's source, and looks for overloads, again for each layer of each publish."""
    recursive = torch.jit._recursive
    parse, find, plain = functools.cache(recursive.get_jit_def), recursive.get_overload_annotations, set()

    def overloads(layer, ignored):
        found = {} if type(layer) in plain else find(layer, ignored)
        if not found:
            plain.add(type(layer))
        return found

    recursive.get_overload_annotations = overloads
    recursive.get_jit_def = lambda method, *names, **options: parse(
        getattr(method, "__func__", method), *names, **options
    )


def _kind(module):
    """What a model's file holds besides numbers."""
    return repr(
        [
            (path, type(layer), [one for name, one in vars(layer).items() if name[0] != "_" and _is_text(one)])
            for path, layer in module.named_modules()
        ]
    )


def _is_text(setting):
    return isinstance(setting, str | list | tuple | dict)


def compile_each_kind_of_file_once():
    """A publish verifies its file, which it first compiles again. That is a third of a small publish.

    Only the first file of each kind is compiled. Another is verified as the scripted module from which it was saved.
    """
    script, load_sharing, load_script = torch.jit.script, writing.load_sharing, artifact.load_script
    seen, last = set(), {}

    @functools.wraps(script)
    def remember(source, *arguments, **options):
        scripted = script(source, *arguments, **options)
        if isinstance(source, Retriever):
            last.clear()
            last[source] = scripted
        return scripted

    def load(module, from_file):
        scripted, kind = last.pop(module, None), _kind(module)
        if scripted is not None and kind in seen and artifact.load_script is load_script:  # or a test spoils the file
            return scripted
        loaded = load_sharing(module, from_file)
        seen.add(kind)
        return loaded

    torch.jit.script, writing.load_sharing = remember, load
