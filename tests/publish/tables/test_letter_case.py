import pyarrow as pa
import pytest

from silvergrace.config import Config
from silvergrace.publish import build, flow
from silvergrace.publish.tables import read_items, read_users
from silvergrace.publish.tables.targeting import compile_targeting


@pytest.mark.parametrize(("read", "key"), [(read_items, "item_id"), (read_users, "user_id")])
def test_in_a_column(caplog, cells, read, key):
    written = [["US", "Köln"], None, ["DE"], ["KÖLN", "us"]]
    table = read(pa.table({key: list("aAbB"), "Place": written, "other": ["de", "Fr", "Fr", "It"]}))
    assert cells(table.attributes["place"]) == written
    (warning,) = caplog.messages
    assert "field Place: values differ only by letter case: " in warning
    assert "'Köln' (row 2) and 'KÖLN' (row 5); 'US' (row 2) and 'us' (row 5)." in warning


def test_among_the_rules(caplog):
    rules = ["country = 'US' AND city = 'Köln'", "language = 'us' OR city = 'Köln'", "Country IN ('us', 'CA')"]
    compile_targeting(read_items(pa.table({"item_id": range(2), "targeting": rules[:2]})), Config())
    assert not caplog.messages
    compile_targeting(read_items(pa.table({"item_id": range(3), "targeting": rules})), Config())
    assert "letter case: country = 'US' and country = 'us'. " in caplog.text


def test_between_the_rules_and_the_users(caplog, tmp_path, monkeypatch):
    def stop(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(flow, "train", stop)
    items = pa.table({"item_id": [1], "targeting": ["country IN ('us', 'DE', 'FR') AND language = 'de'"]})
    events = pa.table({"user_id": [1], "item_id": [1], "position": [1]})
    users = pa.table({"user_id": [1, 2], "Country": ["US", "DE"], "age": [3, 4]})
    with pytest.raises(KeyboardInterrupt):
        build(items, events=events, users=users, out=tmp_path / "model.pt", device="cpu")
    assert "letter case: country = 'us' (a rule) and country = 'US' (a user). " in caplog.text
