"""RecTools' SASRec, as a peer that learns from the same events and answers the same requests.

It has the LiGR layers that RecTools recommends, and otherwise its defaults, among them the softmax over all items.
SASRec knows nothing of time, so it is given three aids: long histories are cut into pieces and not truncated, a second
stage weighs events by their recency, and a request with no known item gets the trending ones. Each stage ends at the
epoch that validates best.
"""

import copy
import logging
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from silvergrace.publish.compare.cases import CaseBuilder, Cases
from silvergrace.publish.tables.columns import Events
from silvergrace.publish.training.histories import without_last
from silvergrace.publish.training.metrics import find_ranks

log = logging.getLogger("silvergrace")

CANDIDATES = 256
MAX_HISTORY, MAX_EPOCHS, PATIENCE = 100, 200, 5
STAGES = {"all events alike": 120.0, "recent events first": 60.0}  # after so many seconds, a stage begins no epoch
STEP = 8192  # positions in a batch, where RecTools' 128 histories would leave a GPU idle
VALIDATING = 1000  # users, at most


def sasrec(
    events: Events,
    cases: Cases,
    numbers: dict[str, int],
    cut: float,
    half_life: float,
    device: torch.device,
    seed: int,
    epochs: int | None = None,
) -> list[np.ndarray] | None:
    """Each request's best item numbers, or None without RecTools. `epochs` caps each stage."""
    try:
        from pytorch_lightning import LightningModule, Trainer
        from pytorch_lightning.callbacks import LambdaCallback
        from pytorch_lightning.plugins.environments import LightningEnvironment
        from rectools.dataset import Dataset
        from rectools.models.nn.transformers.ligr import LiGRLayers
        from rectools.models.nn.transformers.sasrec import SASRecModel
    except ImportError as error:
        log.warning("SASRec's rows are left out: %s. For them, run `pip install 'rectools[torch]==0.19.*'`.", error)
        return None

    events = events.keep((events.times < cut) & (events.items < len(numbers)))
    recency = np.exp2((events.times - cut) / half_life)
    trending = np.bincount(events.items, recency, len(numbers))
    validation, kept = _hold_out(events, numbers, any(request["exclude"] for request in cases.requests))
    events, recency = events.keep(kept), recency[kept]
    length = int(np.clip(np.quantile(np.diff(events.offsets), 0.95), 2, MAX_HISTORY))

    def validate(trainer: Trainer, module: LightningModule) -> None:
        found = np.stack(_recommend(model, validation.requests, numbers, trending, device))
        places = find_ranks(found, validation.owners, validation.targets).places
        trainer.should_stop = best.is_done(module, float(np.mean((places < CANDIDATES) / np.log2(places + 2.0))))
        module.train()

    def trainer() -> Trainer:
        on_gpu = device.type == "cuda"
        return Trainer(
            accelerator=device.type,
            devices=[device.index or 0] if on_gpu else 1,
            precision="bf16-mixed" if on_gpu else "32-true",
            callbacks=[LambdaCallback(on_train_epoch_end=validate)],
            plugins=[LightningEnvironment()],  # or it would look for a cluster, and start MPI where that is installed
            max_epochs=MAX_EPOCHS,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    torch.manual_seed(seed)
    model = SASRecModel(
        transformer_layers_type=LiGRLayers,
        session_max_len=length,
        batch_size=max(128, STEP // length),
        get_trainer_func=trainer,
    )
    table = _interactions(events, length)
    # RecTools divides by the number of losses above 0, so no weight may round to that.
    for stage, weights in zip(STAGES, (1.0, recency / recency.mean() + 1e-6)):
        best = _BestEpoch(stage)
        model.fit_partial(Dataset.construct(table.assign(weight=weights)), 0, epochs or MAX_EPOCHS)
        model.lightning_model.load_state_dict(best.weights)
        model.fit_trainer.should_stop = False
    return _recommend(model, cases.requests, numbers, trending, device)


class _BestEpoch:
    """Keeps the weights that validated best in a stage, and says when that is over."""

    def __init__(self, stage: str) -> None:
        self.weights: dict[str, torch.Tensor] = {}
        self._stage, self._score, self._stale = stage, -1.0, 0
        self._began: float | None = None

    def is_done(self, module: torch.nn.Module, score: float) -> bool:
        self._began = self._began or time.monotonic()  # from the first epoch's end, so that preparing is not counted
        self._stale += 1
        if score > self._score:
            self.weights, self._score, self._stale = copy.deepcopy(module.state_dict()), score, 0
        log.info("SASRec, %s: validation NDCG %.4f, and at best %.4f.", self._stage, score, self._score)
        if late := time.monotonic() - self._began > STAGES[self._stage]:
            log.info("This stage of SASRec is out of time.")
        return late or self._stale >= PATIENCE


def _hold_out(events: Events, numbers: dict[str, int], exclude_seen: bool) -> tuple[Cases, np.ndarray]:
    """The last moments of some of the latest users, and which events are left to train on."""
    ends = events.offsets[1:].copy()
    cuts = without_last(events, ends)
    able = np.flatnonzero(cuts > events.offsets[:-1])
    latest = able[np.argsort(-events.times[ends[able] - 1], kind="stable")]
    chosen = np.sort(latest[::4][: min(VALIDATING, 1 + len(able) // 20)])  # most of the latest events still teach
    builder = CaseBuilder(events, pa.array(list(numbers), pa.large_string()), None, exclude_seen, "")
    cases = builder.last_events(chosen, np.ones(len(numbers) + len(events.former_ids), bool), False)
    ends[chosen] = cuts[chosen]
    return cases, np.arange(len(events.items)) < ends[events.users()]


def _interactions(events: Events, length: int) -> Any:
    """The events as RecTools' table, in which each piece of a history is a user and the times only give the order."""
    order, users = np.arange(len(events.items)), events.users()
    later = events.offsets[users + 1] - 1 - order
    pieces = later // (length + 1) * len(events.user_ids) + users
    return pa.table({"user_id": pieces, "item_id": events.items, "datetime": order.astype("M8[s]")}).to_pandas()


@torch.no_grad()
def _recommend(
    model: Any, requests: Sequence[dict[str, Any]], numbers: dict[str, int], trending: np.ndarray, device: torch.device
) -> list[np.ndarray]:
    """Scores as `model.recommend` does, which takes neither a list of exclusions nor an empty history."""
    network, length = model.torch_model.to(device).eval(), model.session_max_len
    known = model.data_preparator.get_known_item_ids().astype(np.int64)
    tokens = np.zeros(len(numbers), np.int64)  # 0 pads
    tokens[known] = model.data_preparator.get_known_items_sorted_internal_ids()
    vectors, fallback = network.item_model.get_all_embeddings(), torch.from_numpy(trending).to(device, torch.float32)
    columns, found = torch.from_numpy(tokens).to(device), list[np.ndarray]()
    for first in range(0, len(requests), 1024):
        part = requests[first : first + 1024]
        histories, excluded = np.zeros((len(part), length), np.int64), np.zeros((len(part), len(numbers)), bool)
        for row, request in enumerate(part):
            history = tokens[[numbers[item_id] for item_id in request["history"] if item_id in numbers]]
            history = history[history > 0][-length:]
            histories[row, length - len(history) :] = history
            excluded[row, [numbers[item_id] for item_id in request["exclude"] if item_id in numbers]] = True
        given = torch.from_numpy(histories).to(device)
        scores = network.encode_sessions({"x": given}, vectors)[:, -1] @ vectors[columns].T
        scores = torch.where(given[:, -1:] > 0, scores.masked_fill(columns == 0, -1e30), fallback)
        scores.masked_fill_(torch.from_numpy(excluded).to(device), -torch.inf)
        found += list(scores.topk(min(CANDIDATES, len(numbers))).indices.cpu().numpy())
    return found
