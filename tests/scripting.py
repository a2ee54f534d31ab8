"""Runs a module the way a bare host does."""

import io

import torch

from silvergrace.machine import torchscript


def reloaded(module: torch.nn.Module, device: torch.device | str = "cpu") -> torch.jit.ScriptModule:
    """Scripted, saved and loaded: some code that scripts does not survive the last two."""
    torchscript.bind()
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(module), file)
    file.seek(0)
    return torch.jit.load(file, map_location=device)
