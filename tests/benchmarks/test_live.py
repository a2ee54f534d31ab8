import pytest

from benchmarks.live.ads import Probe

ROWS = {
    "pause_ms",
    "pause_campaign_worst_ms",
    "upsert_1000_ms",
    "upsert_1_ms",
    "upsert_1_crowded_ms",
    "first_upsert_ms",
    "upsert_all_s",
    "upsert_load_p99_ms",
    "list_ms",
    "list_campaign_ms",
    "list_serving_ms",
    "list_load_p99_ms",
}


@pytest.mark.slow
def test_the_small_suite_passes_its_checks_and_gives_every_row(small_suite):
    rows = small_suite("live")
    assert all(rows[name] > 0 for name in ROWS | {"hybrid_b16_host_ms", "fresh_hybrid_b16_host_ms"})
    assert 1 + rows["fresh_overhead"] == pytest.approx(rows["fresh_hybrid_b16_ms"] / rows["hybrid_b16_ms"], 1e-3)
    assert rows["upsert_load_failed"] < rows["upsert_load_requests"]


@pytest.mark.parametrize(("eligible", "ids"), [("abc", "ad"), ("abc", "a"), ("abc", "aa"), ("", "")])
def test_the_check_of_an_upsert_sees_a_wrong_or_empty_answer(eligible, ids):
    assert Probe({"k": 2}, set("abc")).agrees(["c", "a"])
    assert not Probe({"k": 2}, set(eligible)).agrees(list(ids))
