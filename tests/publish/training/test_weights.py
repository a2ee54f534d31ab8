import numpy as np
import pyarrow as pa
import pytest

import silvergrace
from silvergrace import InputError
from tests.worlds import TINY, catalog, names

CONFIG = TINY | {"training": TINY["training"] | {"weights": "Worth", "epochs": 4}}


def log(worth):
    items = np.random.default_rng(0).integers(20, size=3000)
    columns = {"user_id": np.arange(3000) // 5, "item_id": np.array(names(20))[items], "position": range(3000)}
    return pa.table(columns | {"worth": worth(items)})


def test_heavier_events_count_for_more_and_one_absurd_row_does_not(publish):
    def worth(items):
        weights = np.select([items == 3, items < 10], [20.0, 1.0], 0.0)
        weights[np.flatnonzero(items == 15)[0]] = 1e30
        return weights

    model = silvergrace.load(publish(catalog(20), CONFIG, events=log(worth)), "cpu")
    for response in model.retrieve([{"history": [id], "k": 8, "mode": "ann", "rank": False} for id in names(20)[4:]]):
        assert response.ids[0] == "item-3"
        assert len(set(response.ids) - set(names(10))) <= 2


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (log(lambda items: items - 1), "a weight is a number of 0 or more"),
        (log(lambda items: pa.array(items, mask=items == 2)), "Write 1 for an ordinary event"),
        (log(lambda items: items * 0), "no event has a weight above 0"),
        (log(lambda items: items).drop_columns("worth"), "training.weights"),
    ],
)
def test_refusals(publish, events, message):
    with pytest.raises(InputError, match=message):
        publish(catalog(20), CONFIG, events=events)
