import dataclasses

import numpy as np
import pytest
import torch

from silvergrace.publish.training import distillation, gradients, loop, ranking
from silvergrace.publish.training.gradients import Backward, grown_shapes, padded
from tests.histories import SMALL, catalog, event_log, fit, topic_walks


class Checked(Backward):
    """Holds each of a stage's first steps, padded or replayed as on a GPU, to the same step computed plainly."""

    def __init__(self, loss, parameters, mixed):
        super().__init__(loss, parameters, mixed=False)
        self.steps = 0
        STAGES.append(self)

    def __call__(self, batch):
        loss, self.steps = super().__call__(batch), self.steps + 1
        if self.steps <= 6:
            found = loss, [one.grad for one in self._parameters]
            if self._on_gpu:
                other = [type(part)(*(one.cuda() for one in part)) for part in batch]
            else:
                other = [type(part)(*(padded(one, [len(one) + 3, *one.shape[1:]]) for one in part)) for part in batch]
            torch.testing.assert_close(found, self._computed(other), rtol=1e-3, atol=1e-4)
        return loss


STAGES = []


def test_padding_changes_no_loss_or_gradient(monkeypatch, device):
    for module in (loop, ranking):
        monkeypatch.setattr(module, "Backward", Checked)
    monkeypatch.setattr(gradients, "HEADROOM", 1.01)  # so that a GPU captures several graphs
    monkeypatch.setattr(distillation, "_exponential", torch.ones_like)
    walks = [walk[: 4 + user % 9] for user, walk in enumerate(topic_walks(300, 4, 400, 12))]
    config = dataclasses.replace(SMALL, training=dataclasses.replace(SMALL.training, input_dropout=0, dropout=0))
    fit(catalog(300), event_log(walks), config=config, epochs=1, holdout=True, device=device)
    assert len(STAGES) >= 3
    assert min(stage.steps for stage in STAGES) > 1


@pytest.mark.parametrize(("shape", "grown"), [((90, 4), (100, 5)), ((100, 7), (100, 7)), ((200, 5), (220, 5))])
def test_shapes_only_grow(shape, grown):
    tensor = torch.rand(shape) + 1
    assert list(grown_shapes([tensor], [torch.empty(100, 5)])) == [grown]
    assert np.array_equal(padded(tensor, grown), np.pad(tensor, [(0, a - b) for a, b in zip(grown, shape)]))
