"""What becomes of an edit in the versions that are published after it."""

import functools
import time

import pyarrow as pa
import pytest

import silvergrace
from silvergrace.live import edits
from silvergrace.live.times import VersionTimes, iso_time
from silvergrace.publish.reindex.folding import Edited
from tests.editing import Recorded, Redated

AGES = (13, 18, 21, 25, 30)
OTHER = {"item_id": "other", "embedding": [0, 1], "targeting": "FALSE"}


@pytest.fixture(scope="module")
def version(publish):
    """Makes a new version, whose table has the ad for that age and over, or lacks it."""

    def publishing(age, embedding, **options):
        rows = [OTHER, ad(age) | {"embedding": list(embedding)}] if age else [OTHER]
        return publish(pa.Table.from_pylist(rows), **options)

    def version(age, embedding=(1, 0), **options):
        if options:
            return publishing(age, embedding, **options)
        return Redated(once(age, embedding), time.time_ns() // 1000)

    once = functools.cache(publishing)
    return version


def ad(age):
    return {"item_id": "ad", "targeting": f"age >= {age}"}


def youngest(host, path=None):
    """The least of `AGES` that is served the ad."""
    answers = silvergrace.Model(host.engine(path)).retrieve([{"vector": [1, 1], "user": {"age": age}} for age in AGES])
    return next((age for age, answer in zip(AGES, answers) if answer.ids), None)


@pytest.mark.parametrize(
    ("table", "served", "held", "overridden"),
    [(18, 21, 1, 0), (21, 21, 0, 0), (25, 25, 0, 1), (13, 13, 0, 1), (None, None, 0, 1)],
)
def test_an_edit_holds_only_while_the_table_says_what_it_replaced(version, table, served, held, overridden):
    host = Recorded(version(18))
    host.upsert([ad(21)])
    catalog = host.catalog(later := version(table))
    assert (youngest(host, later), len(catalog.held), len(catalog.overridden)) == (served, held, overridden)
    assert catalog.count_fresh() == held


def test_an_export_that_has_only_the_first_of_two_edits_does_not_undo_the_second(version):
    host = Recorded(version(18))
    host.upsert([ad(21)])
    host.upsert([ad(25)])
    assert [youngest(host, version(age)) for age in (18, 21, 30)] == [25, 25, 30]


def test_a_rule_remembers_all_that_it_replaced_since_the_last_promotion(version):
    host = Recorded(version(18))
    host.upsert([ad(21)])
    host.upsert([ad(25)])
    host.promote(version(21))
    for age in range(1000, 1000 + 2 * edits.MOST_REPLACED):
        host.upsert([ad(age)])
    assert [youngest(host, version(age)) for age in (18, 21, 25, 30)] == [None, None, None, 30]
    host.promote(version(25))
    assert len(host.edits().edits["ad"].cells["targeting"].replaced) == edits.MOST_REPLACED
    assert [youngest(host, version(age)) for age in (18, 25)] == [None, None]


def test_a_settled_edit_is_over_for_later_versions_and_holds_for_earlier_ones(version):
    host = Recorded(first := version(18))
    host.upsert([ad(21)])
    stale, agreeing, waiting = version(18), version(21), version(18)
    assert youngest(host, waiting) == 21  # as no version that settles it has been the default
    host.promote(agreeing)
    assert [youngest(host, one) for one in (first, stale, waiting, version(18))] == [21, 21, 18, 18]
    host.promote(first)
    assert (youngest(host), youngest(host, version(18))) == (21, 18)


def test_an_edit_made_after_a_publish_began_holds_for_it_and_for_the_next_of_that_table(version):
    host, waiting = Recorded(version(18)), version(13)
    host.upsert([ad(21)])
    host.promote(waiting)
    assert (youngest(host), youngest(host, version(13))) == (21, 21)


@pytest.mark.parametrize("older", [None, 21])
def test_a_rollback_settles_no_later_edit(version, older):
    first, host = version(older), Recorded(version(18))
    host.upsert([ad(21)])
    host.promote(first)
    assert (youngest(host), youngest(host, version(18))) == (older, 21)


def test_a_new_item_stays_until_a_table_has_it_and_then_goes_with_the_table(version):
    host = Recorded(first := version(None))
    host.upsert([ad(21) | {"embedding": [1, 0]}])
    for table, served in ((None, 21), (25, 25), (None, None)):
        host.promote(version(table))
        assert (youngest(host), youngest(host, first)) == (served, 21)


def test_content_is_merged_like_a_column(version):
    def score(path):
        request = {"vector": [1, 0], "user": {"age": 30}}
        return round(float(silvergrace.Model(host.engine(path)).retrieve([request])[0].scores[0]))

    host = Recorded(version(18))
    host.upsert([{"item_id": "ad", "embedding": [5, 0]}])
    assert [score(version(18, embedding)) for embedding in ((1, 0), (9, 0))] == [5, 9]
    assert youngest(host, version(None)) is None


def test_a_deleted_item_stays_deleted_and_comes_back_with_its_last_rule(version):
    host = Recorded(version(18))
    host.upsert([ad(21)])
    host.delete(["ad"])
    for table in (18, 25, None):
        host.promote(version(table))
        assert youngest(host) is None
    host.upsert([{"item_id": "ad", "embedding": [1, 0]}])
    assert youngest(host) == 25


def test_a_given_time_ends_the_edits_and_deletes_before_it(version):
    host = Recorded(first := version(18))
    host.upsert([ad(21)])
    host.delete(["ad"])
    given = functools.partial(version, 18, catalog_as_of=iso_time(host.edits().until))
    host.promote(given())
    assert [youngest(host, one) for one in (first, None, version(18))] == [None, 18, 18]
    host.upsert([ad(25)])
    assert youngest(host, first) is None
    assert youngest(host, version(30, catalog_as_of=given.keywords["catalog_as_of"])) == 25


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(("written", "after"), [(2000, 1000), (1060, 1000), (1000, 940), (460, 400)])
def test_a_file_that_seems_to_be_from_the_future_shows_how_far_the_hosts_clock_is_behind(given, written, after):
    began = iso_time(1000 * 10**6)
    manifest = {"catalog_as_of": began, "publish": {"began": began, "seconds": 60, "as_of_given": given}}
    assert VersionTimes.of(manifest, written)[:2] == (1000 * 10**6, after * 10**6)


def test_a_table_with_no_column_of_rules_takes_no_rule_away(publish):
    rows = [{"item_id": id, "embedding": [1, 0]} for id in ("ad", "other")]
    host = Recorded(publish(pa.Table.from_pylist(rows[1:])))
    host.upsert([rows[0] | ad(21), OTHER])
    tables = rows, [row | {"targeting": "" if row is rows[0] else "FALSE"} for row in rows]
    assert [youngest(host, publish(pa.Table.from_pylist(table))) for table in tables] == [21, 13]


def test_a_file_that_was_folded_from_one_replica_means_the_same_on_the_others(version, publish):
    first = version(18)
    replicas = [Recorded(first), Recorded(first)]
    for replica in replicas:
        replica.upsert([ad(21)])
    for table, served in ((18, 21), (25, 25)):
        export = pa.Table.from_pylist([OTHER, ad(table) | {"embedding": [1, 0]}])
        folded = publish(Edited(export, replicas[0].edits()), from_model=first.path)
        assert [youngest(one, folded) for one in (*replicas, Recorded(folded))] == [served] * 3


@pytest.mark.parametrize("deleted", [False, True])
def test_a_host_that_starts_from_a_folded_file_keeps_its_edits(version, publish, deleted):
    host, export = Recorded(first := version(18)), pa.Table.from_pylist([OTHER, ad(18) | {"embedding": [1, 0]}])
    host.upsert([ad(21)])
    host.delete(["ad"] * deleted)
    folded, served = publish(Edited(export, host.edits()), from_model=first.path), None if deleted else 21
    assert youngest(Recorded(folded), version(18)) == served
    refolded = publish(Edited(export, Recorded(first).edits()), from_model=folded)  # with an empty state
    assert youngest(Recorded(refolded)) == served
    model = silvergrace.load(folded, "cpu")
    assert model.item("ad")["status"] == ("deleted" if deleted else "serving")
    model.upsert([{"item_id": "ad", "embedding": [2, 0]}])
    assert model.item("ad")["item"]["targeting"] == "age >= 21"


@pytest.mark.parametrize("folds", [False, True])
def test_an_edit_that_format_1_folded_neither_undoes_nor_yields_to_a_wider_table(folds):
    def row(age, end, bid):
        return {"item_id": ("",), "text": (), "targeting": (f"age >= {age}",), "end": (end,), "bid": (bid,)}

    def served(table, published=30):
        listing, version = edits.PublishedRow(table, table), VersionTimes(published, published, folds=folds)
        return edits.merge(edit, listing, version).served, edits.settle(edit, listing, version)

    indexed = row(21, "500.0", "2")
    edit = edits.Edit({name: edits.Cell(value, 15) for name, value in indexed.items() if name != "text"}, whole_at=15)
    edit = edits.settle(edit, edits.PublishedRow(indexed, indexed), VersionTimes(20, 10, True, 20, True))
    assert served(row(18, "900.0", "1"))[0]["end"] == ("500.0",)
    values, edit = served(narrower := row(25, "100.0", "1"))
    assert (values["targeting"], values["end"]) == (("(age >= 21) AND (age >= 25)",), ("100.0",))
    assert (values["bid"], served(narrower, 40)[0]) == (("2",) if folds else ("1",), values)
    assert served(changed := row(13, "900.0", "3"), 40)[0] == changed
