"""What tests/publish/training/test_ranks.py runs under torchrun. Each rank saves what it saw, and runs a command."""

import dataclasses
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from silvergrace import InputError, cli
from silvergrace.config import CompressionConfig, RankerConfig
from silvergrace.publish.compression.stage import compress
from silvergrace.publish.training import checkpoint, loop, ranking
from silvergrace.publish.training.torchrun import joined
from tests.histories import CPU, SMALL, catalog, event_log, fit, topic_texts, topic_walks


def labelled(walks):
    events = event_log(walks)
    return dataclasses.replace(events, labels={"click": (events.items % 3 == 0).astype(np.float32)})


def settings(**training):
    training = dataclasses.replace(SMALL.training, **training)
    compression = CompressionConfig("int4", recovery_epochs=1, max_recall_loss=1)
    return dataclasses.replace(SMALL, training=training, ranker=RankerConfig(tasks=("click",)), compression=compression)


def gradients(users, batch_events):
    """Of every step of every stage. Torch draws nothing and the weights follow a fixed path, so that runs compare."""
    steps = []

    def record(optimizer, *arguments):
        (group,) = optimizer.param_groups
        steps.append(torch.cat([weights.grad.flatten() for weights in group["params"]]))
        group["lr"] = 0
        for weights in group["params"]:
            weights.data += 0.003 * torch.arange(weights.numel()).add(len(steps)).sin().view_as(weights)

    def randperm(count, device=None):
        return torch.from_numpy(np.random.default_rng(0).permutation(count))

    def last_batch_of_one(ranker, towers, examples, *arguments, train=ranking._train):
        with patch.object(ranking, "BATCH", len(examples.wanted) - 1):
            train(ranker, towers, examples, *arguments)

    walks = [walk[: 4 + user % 9] for user, walk in enumerate(topic_walks(300, 4, users, 12))]
    config = settings(input_dropout=0, dropout=0, batch_events=batch_events, negatives=16)
    with ExitStack() as stack:
        stack.enter_context(register_optimizer_step_pre_hook(record))
        stack.enter_context(patch("torch.randperm", randperm))
        stack.enter_context(patch("torch.Tensor.exponential_", lambda noise: noise.fill_(1)))
        stack.enter_context(patch.object(ranking, "_train", last_batch_of_one))
        stack.enter_context(patch.object(ranking, "MIN_REQUESTS", 1))
        trained = fit(catalog(300), labelled(walks), config=config, epochs=1, holdout=True)
        assert ("epochs" in trained.report["ranker"]) == (users > 100)
        compress(trained, config, loop.RunOptions(1, True, 0, CPU))
    return [*steps, trained.layers.tasks.item_logits]


def weights(trained):
    return [trained.vectors, trained.sids, *(dict(layer.named_parameters()) for layer in trained.layers.modules())]


def small(path):
    return fit(catalog(40), event_log(topic_walks(40, 4, users=120, length=5)), epochs=2, holdout=True, checkpoint=path)


def resumed(path):
    epoch, ran = loop._epoch, []

    def interrupted(model, backward, optimizer, windows, schedule, number, random):
        ran.append((schedule.name, number))
        if len(ran) == 2:
            raise KeyboardInterrupt
        return epoch(model, backward, optimizer, windows, schedule, number, random)

    with patch.object(checkpoint, "INTERVAL_SECONDS", 0), patch.object(loop, "_epoch", interrupted):
        with suppress(KeyboardInterrupt):
            small(path)
        return weights(small(path)), ran


def uneven_gradients():
    """Also with batches of one window, of which the second rank has no share."""
    return [gradients(101, 2048), gradients(10, 1)]


def refusal_of_other_items(rank):
    try:
        fit(catalog(40, topic_texts(39, 4) + ["edited" * rank]), event_log(topic_walks(40, 4, 12, 5)), epochs=1)
    except InputError as error:
        return str(error)


def quality():
    return fit(catalog(200, topic_texts(200, 10)), event_log(topic_walks(200, 10, 600, 8)), epochs=3, holdout=True)


def main(folder):
    rank = int(os.environ["RANK"])
    torch.distributed.distributed_c10d._unpickler = None  # by which every collective of objects reads
    seen = {"alone": quality().report if rank else uneven_gradients()}  # each rank does half of the one rank's work
    with joined("cpu"):
        trained = quality()
        seen |= {"gradients": uneven_gradients(), "report": trained.report, "weights": weights(trained)}
        seen |= {"unbroken": weights(small(None)), "resumed": resumed(None if rank else folder / "checkpoint")}
        seen["refusal"] = refusal_of_other_items(rank)
    torch.save(seen, folder / f"{rank}.pt")


if __name__ == "__main__":
    main(Path.cwd())
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "1"  # so that the command can join again, and need not start torch anew
    cli.main()
