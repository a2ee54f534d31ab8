"""`publish --from --events`, on a log in which one item after another is the craze."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import silvergrace
from silvergrace import InputError
from silvergrace.artifact import read
from silvergrace.indexing.strings import strings_of
from silvergrace.publish.compare.flow import compare
from tests.released import models as released
from tests.worlds import NOON, TINY, WIDTH, catalog, in_modes, names, vector_catalog

OLD, ITEMS, EVENTS, USERS = 60, 64, 6000, 900
CUT = NOON - 60 * EVENTS // 4
RANDOM = np.random.default_rng(0)
_users, _times = RANDOM.integers(USERS, size=EVENTS), NOON - 60 * np.arange(EVENTS, 0, -1)
_late = _times >= CUT
_users[_late & (_users % 3 == 0)] += USERS  # newcomers from a new country, who all like one new item
_items = np.where(RANDOM.random(EVENTS) < 0.4, np.arange(EVENTS) // 400, RANDOM.integers(OLD, size=EVENTS))
_items[_late & (RANDOM.random(EVENTS) < 0.6)] = OLD  # the craze for a new item
_items[(_users >= USERS) & (RANDOM.random(EVENTS) < 0.9)] = OLD + 1
LOG = pa.table(
    {"user_id": _users, "item_id": np.array(names(ITEMS))[_items], "timestamp": _times, "sold": _items % 2 == 0}
)
BEFORE, AFTER = LOG.filter(~_late), LOG.filter(_late)
PEOPLE = pa.table({"user_id": range(2 * USERS), "country": ["US", "FR"] * (USERS // 2) + ["NZ"] * USERS})
CONFIG = TINY | {"ranker": {"tasks": ["sold"]}, "training": TINY["training"] | {"positives": "", "epochs": 8}}
TODAY = catalog(ITEMS).slice(2)  # two items have ended, and four are new


@pytest.fixture(scope="module")
def yesterday(publish):
    return publish(catalog(OLD), CONFIG, events=BEFORE, users=PEOPLE, epochs=2)


@pytest.fixture(scope="module")
def counted(publish, yesterday):
    return publish(TODAY, None, from_model=yesterday, events=LOG, epochs=0)


def best(path, **request):
    requests = in_modes(k=2, time=NOON, **request)
    return [response.ids for response in silvergrace.load(path, "cpu").retrieve(requests)]


def counts(path):
    """By item: its events, and its decayed counts."""
    module = read(path)[1]
    summary, trend, ids = module.pipeline.ranker.summary, module.pipeline.boost, strings_of(module.item_encoder.ids)
    trend = trend and trend.trend
    return {
        id: (float(summary.totals[entry, 0]), *([] if trend is None else trend.counts[:, entry].tolist()))
        for entry, id in enumerate(ids.to_pylist(), 1)
    }


def assert_same_counts(path, other):
    found, expected = counts(path), counts(other)
    assert {id: one[0] for id, one in found.items()} == {id: one[0] for id, one in expected.items()}
    np.testing.assert_allclose([found[id] for id in expected], list(expected.values()), rtol=0.05, atol=1e-6)


def test_counting_alone_brings_in_the_new_craze_and_changes_no_weight(yesterday, counted):
    assert all(set(ids) == {f"item-{OLD}", f"item-{OLD + 1}"} for ids in best(counted))
    before, after = (read(path)[1].pipeline for path in (yesterday, counted))
    torch.testing.assert_close(after.generator.decoder.state_dict(), before.generator.decoder.state_dict())
    torch.testing.assert_close(dict(after.ranker.named_parameters()), dict(before.ranker.named_parameters()))
    request = {"history": ["item-0", "item-7"], "user": {"country": "FR"}}  # the first is now a former item
    tastes = [
        silvergrace.load(path, "cpu").explain(request, "item-9")["parts"]["taste"] for path in (yesterday, counted)
    ]
    assert tastes[1] == pytest.approx(tastes[0], abs=2e-3)


def test_no_event_is_counted_twice_however_the_log_is_given(publish, yesterday, counted):
    expected, earlier = counts(counted), counts(yesterday)
    for id, (events, *_) in expected.items():
        assert events == earlier.get(id, [0])[0] + pc.sum(pc.equal(AFTER["item_id"], id)).as_py()
    halfway = publish(TODAY, None, from_model=yesterday, events=LOG.slice(4000, 1200), epochs=0)
    for start, events in [(yesterday, AFTER), (halfway, LOG), (counted, LOG)]:
        assert_same_counts(publish(TODAY, None, from_model=start, events=events, epochs=0), counted)


def test_events_that_arrive_late_are_counted_too(publish, yesterday, counted):
    delayed = (_times > NOON - 7200) & (np.arange(EVENTS) % 3 == 1)
    without = publish(TODAY, None, from_model=yesterday, events=LOG.filter(~delayed), epochs=0)
    assert_same_counts(publish(TODAY, None, from_model=without, events=AFTER, epochs=0), counted)


@pytest.mark.slow
def test_training_learns_the_events_that_were_only_counted_and_counts_none_again(publish, counted, caplog):
    path = publish(TODAY, None, from_model=counted, events=LOG, users=PEOPLE, epochs=8)
    assert [ids[0] for ids in best(path, user={"country": "NZ"})] == [f"item-{OLD + 1}"] * 3
    assert [ids[0] for ids in best(path, user={"country": "FR"})] == [f"item-{OLD}"] * 3
    assert_same_counts(path, counted)
    assert read(path)[0]["training"]["events"] == len(AFTER)
    assert "only counted" not in caplog.text
    publish(TODAY, None, from_model=counted, events=AFTER.slice(1000), users=PEOPLE, epochs=1)
    assert "lacks 1,000 events that the earlier model only counted" in caplog.text


@pytest.mark.slow
def test_successors_add_up_as_if_all_were_counted_at_once(publish):
    def strengths(path):
        module = read(path)[1]
        summary, ids = module.pipeline.ranker.summary, ["", *strings_of(module.item_encoder.ids).to_pylist()]
        cells = summary.strengths.nonzero().tolist()
        return {(ids[row], ids[summary.followers[row, at]]): float(summary.strengths[row, at]) for row, at in cells}

    config = TINY | {"training": TINY["training"] | {"validation_share": 0}}
    whole, first = (publish(catalog(ITEMS), config, events=events, epochs=1) for events in (LOG, BEFORE))
    refreshed = publish(catalog(ITEMS), None, from_model=first, events=LOG, epochs=0)
    assert strengths(refreshed) == pytest.approx(strengths(whole), rel=2e-3)


@pytest.mark.slow
def test_training_on_learns_new_items_and_attribute_values(publish, yesterday):
    path = publish(TODAY, None, from_model=yesterday, events=AFTER, users=PEOPLE, epochs=8)
    assert [ids[0] for ids in best(path, user={"country": "NZ"})] == [f"item-{OLD + 1}"] * 3
    assert [ids[0] for ids in best(path, user={"country": "FR"})] == [f"item-{OLD}"] * 3
    manifest, before = (silvergrace.load(one, "cpu").manifest for one in (path, yesterday))
    training = manifest["training"]
    assert (training["from"], training["user_features"], training["new_items"]) == (before["model_version"], 3, 2)
    assert (training["log"]["latest"], manifest["sizes"]["former_items"]) == (NOON - 60, 2)


def test_a_stray_time_hides_no_later_event(publish, tmp_path):
    now = int(np.datetime64("now").astype(int))
    log = LOG.set_column(2, "timestamp", [_times - NOON + now])
    stray = pa.table({"user_id": [1], "item_id": ["item-3"], "timestamp": [now + 10**7], "sold": [True]})
    first = publish(catalog(ITEMS), TINY, events=pa.concat_tables([log.filter(~_late), stray]), epochs=1)
    few = pa.concat_tables([log.filter(_late).slice(0, 20), stray])
    second = publish(catalog(ITEMS), None, from_model=first, events=few, epochs=0)
    assert sum(one[0] for one in counts(second).values()) == pytest.approx(
        sum(one[0] for one in counts(first).values()) + 20
    )
    assert f"item-{OLD}" in best(publish(catalog(ITEMS), None, from_model=second, events=log, epochs=0))[0]
    whole = pa.concat_tables([log, stray])
    assert compare(second, whole, after=now - 600, out=tmp_path, device="cpu")["protocol"]["targets"] == 10


def test_new_events_may_all_be_for_items_that_have_ended(publish, yesterday):
    ended = AFTER.filter(pc.is_in(AFTER["item_id"], pa.array(names(2))))
    path = publish(TODAY, None, from_model=yesterday, events=ended, epochs=0)
    assert counts(path)["item-0"][0] > counts(yesterday)["item-0"][0]


@pytest.mark.parametrize("kind", ["", pytest.param("int4", marks=pytest.mark.slow)])
def test_a_released_model_is_refreshed_from_its_whole_log(publish, kind):
    arguments, start = released.KINDS[kind](), released.artifact_path(1, kind)
    items, events = arguments["items"], arguments["events"]
    with pytest.raises(InputError, match="Give the whole log this once"):
        publish(items, None, from_model=start, events=events.slice(800))
    path = publish(items, None, from_model=start, events=events, users=arguments["users"], epochs=1)
    total = sum(events for events, *_ in counts(path).values())
    chosen = pc.sum(events["click"]).as_py() if kind else len(events)  # the others are impressions
    assert 0.9 * chosen < total <= chosen
    # Positions do not tell old events from new, so none is added to a count that may hold it.
    again = publish(items, None, from_model=path, events=events.slice(500), epochs=0)
    assert sum(events for events, *_ in counts(again).values()) == total
    assert read(again)[0]["config"]["compression"] == read(start)[0]["config"]["compression"]


@pytest.mark.parametrize("version", released.RELEASED_FORMATS[1:])
def test_a_released_model_tells_a_late_event_from_those_that_it_counted(publish, version):
    arguments, start = released.trending(), released.artifact_path(version, "trending")
    events = arguments["events"]
    late = events.slice(len(events) - 3, 1).set_column(0, "user_id", [["u0"]]).set_column(1, "item_id", [["sku-47"]])
    path = publish(arguments["items"], None, from_model=start, events=pa.concat_tables([events, late]), epochs=0)
    before, after = counts(start), counts(path)
    assert {id: more for id in after if (more := after[id][0] - before[id][0])} == {"sku-47": 1}


def test_refusals(publish, yesterday):
    with pytest.raises(InputError, match="has no timestamps"):
        publish(TODAY, None, from_model=yesterday, events=AFTER.rename_columns({"timestamp": "position"}))
    vectors = vector_catalog(np.eye(WIDTH))
    with pytest.raises(InputError, match="no training to go on from"):
        publish(vectors, None, from_model=publish(vectors), events=AFTER)


def test_a_log_that_lies_wholly_in_the_future_is_refused(publish, yesterday):
    events = AFTER.drop_columns("timestamp").append_column("timestamp", pc.add(AFTER["timestamp"], 2 * 10**9))
    with pytest.raises(InputError, match="every event has a time in the future"):
        publish(TODAY, None, from_model=yesterday, events=events)
