import json
from collections import Counter
from itertools import pairwise

import pytest

from silvergrace import InputError
from silvergrace.publish.config_file import load_config
from silvergrace.publish.demo import TOPICS, generate_world, write_world
from silvergrace.publish.tables import read_events, read_items, read_users
from silvergrace.request.parsing import parse_request
from silvergrace.rules.schema import check_user, parse_targeting


@pytest.fixture(scope="module")
def world():
    return generate_world(users=100)


def test_the_seed_decides_the_world(world):
    assert generate_world(users=100) == world
    assert generate_world(seed=1, users=100) != world


def test_the_files_read_back_without_a_warning(world, tmp_path, caplog):
    files = write_world(world, tmp_path)
    declared = load_config(files.config).user_attributes
    items = read_items(files.items)
    assert items.ids.to_pylist() == list(world.ads)
    assert len(read_events(files.events, items).items) == len(world.events)
    assert set(read_users(files.users).attributes) == set(declared)
    for rule in items.targeting.drop_null().unique().to_pylist():
        parse_targeting(rule, declared)
    for line in files.requests.read_text().splitlines():
        check_user(parse_request(json.loads(line)).user, declared)
    assert not caplog.text


def test_a_click_is_usually_on_the_next_product(world):
    following = {one: after for products in TOPICS.values() for one, after in pairwise(products)}
    products = [world.ads[event["item_id"]]["product"] for event in world.events]
    steps = Counter(following.get(one) == after for one, after in pairwise(products))
    assert steps[True] > steps[False]


def test_only_an_earlier_demo_is_overwritten(world, tmp_path):
    assert write_world(world, tmp_path / "demo") == write_world(world, tmp_path / "demo")
    (tmp_path / "items.csv").write_text("mine")
    with pytest.raises(InputError, match=r"items\.csv exists, and the demo did not write it"):
        write_world(world, tmp_path)
    assert (tmp_path / "items.csv").read_text() == "mine"
