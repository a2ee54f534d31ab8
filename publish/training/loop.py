"""The training loop: one cycle of AdamW in mixed precision, with early stopping and a checkpoint after each epoch."""

import json
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from silvergrace.errors import InputError
from silvergrace.machine.progress import track
from silvergrace.publish.training import distributed
from silvergrace.publish.training.checkpoint import Checkpoint
from silvergrace.publish.training.gradients import Backward
from silvergrace.publish.training.histories import Spans, Validation

log = logging.getLogger("silvergrace")

MIN_STEPS = 32  # in an epoch, where batches of MIN_BATCH events allow it
MIN_BATCH = 128
WARM_UP = 0.1
VALIDATION_REQUESTS = 8192  # after each epoch


class RunOptions(NamedTuple):
    """The arguments of a publish that steer every stage of training."""

    epochs: int | None  # caps each stage
    holdout: bool
    seed: int
    device: torch.device

    def capped(self, epochs: int) -> int:
        return min(epochs, self.epochs or epochs)

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Seeds torch and turns gradients on, and restores both for the caller."""
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []), torch.enable_grad():
            torch.manual_seed(self.seed)
            yield


class Schedule(NamedTuple):
    """How long and how fast one stage trains."""

    name: str
    epochs: int
    patience: int
    batch_events: int
    learning_rate: float


class Objective(nn.Module):
    """What `fit` trains. `forward` takes the parts of a batch, as `Backward` says, and gives this rank's loss."""

    rows_read: Mapping[Tensor, Tensor] = {}  # of a large table, by the last batch: the same on every rank

    def batch(self, windows: Spans, random: np.random.Generator) -> Sequence[Any]:
        """This rank's share of the windows, which may be empty. It draws alike on every rank."""
        raise NotImplementedError

    def validate(self, validation: Validation) -> tuple[float, dict[str, float]]:
        """A score, of which more is better, and figures to show."""
        raise NotImplementedError


def fit(
    model: Objective,
    windows: Spans,
    validation: Validation,
    schedule: Schedule,
    random: np.random.Generator,
    checkpoint: Checkpoint,
) -> dict[str, Any]:
    """Trains the model, and leaves it in eval mode with its best epoch's weights, or its last if nothing validates."""
    device = next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters(), schedule.learning_rate, betas=(0.9, 0.98), fused=True)
    backward = Backward(model, model.parameters(), mixed=True)
    history: list[dict[str, float]] = []
    best: dict[str, Any] = {"score": -math.inf, "epoch": schedule.epochs, "weights": None}
    distributed.sync_parameters(model)
    if saved := distributed.broadcast(lambda: checkpoint.get(schedule.name)):
        history, best = saved["history"], saved["best"]
        model.load_state_dict(saved["weights"])
        optimizer.load_state_dict(saved["optimizer"])
        _set_random_state(saved["random"], random, device)

    while (epoch := len(history) + 1) <= schedule.epochs and epoch - best["epoch"] <= schedule.patience:
        began = time.perf_counter()
        figures = {"loss": _epoch(model, backward, optimizer, windows, schedule, epoch, random)}
        if len(validation):
            score, shown = distributed.broadcast(lambda: model.validate(validation[:VALIDATION_REQUESTS]))
            figures |= shown
            if score > best["score"]:
                weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
                best = {"score": score, "epoch": epoch, "weights": weights}
        history.append(figures)
        said = ", ".join(f"{name.replace('_', ' ')} {value:.4f}" for name, value in figures.items())
        seconds = time.perf_counter() - began
        extra = {"stage": f"{schedule.name.lower()}_epoch", "seconds": seconds}
        log.info("%s, epoch %d of %d: %s (%.1f s)", schedule.name, epoch, schedule.epochs, said, seconds, extra=extra)
        state = {"weights": model.state_dict(), "optimizer": optimizer.state_dict(), "best": best, "history": history}
        checkpoint.put(schedule.name, state | {"random": _random_state(random, device)})
    if len(history) < schedule.epochs:
        log.info("Stopped early: epoch %d was the best.", best["epoch"])
    if best["weights"] is not None:
        model.load_state_dict(best["weights"])
    model.eval()
    return {"epochs": history, "best_epoch": best["epoch"]}


def _epoch(
    model: Objective,
    backward: Backward,
    optimizer: torch.optim.Optimizer,
    windows: Spans,
    schedule: Schedule,
    epoch: int,
    random: np.random.Generator,
) -> float:
    device, events = next(model.parameters()).device, int(windows.sizes.sum())
    steps = min(len(windows), max(math.ceil(events / schedule.batch_events), min(MIN_STEPS, events // MIN_BATCH)))
    total = torch.zeros((), device=device)
    model.train()
    if not distributed.is_main():  # each rank has its own dropout, which a checkpoint of rank 0 is enough to resume
        torch.manual_seed((random.bit_generator.state["state"]["state"] + distributed.rank()) % 2**63)
    batches = np.array_split(random.permutation(len(windows)), steps)
    for step, batch in enumerate(track(batches, f"{schedule.name}, epoch {epoch} of {schedule.epochs}")):
        progress = (epoch - 1 + (step + 0.5) / steps) / schedule.epochs
        optimizer.param_groups[0]["lr"] = schedule.learning_rate * _one_cycle(progress)
        total += backward(model.batch(windows[batch], random))
        distributed.step(optimizer, model.rows_read)
    model.eval()
    if not distributed.all_reduce(total).isfinite():
        raise InputError(f"Training diverged in epoch {epoch}. Lower training.learning_rate.")
    return float(total) / steps


def _one_cycle(progress: float) -> float:
    if progress < WARM_UP:
        return progress / WARM_UP
    return (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2


def _random_state(random: np.random.Generator, device: torch.device) -> dict[str, Any]:
    state = {"numpy": json.dumps(random.bit_generator.state), "cpu": torch.get_rng_state()}
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def _set_random_state(state: dict[str, Any], random: np.random.Generator, device: torch.device) -> None:
    random.bit_generator.state = json.loads(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
