from silvergrace.runtime.encoding import filters
from silvergrace.runtime.encoding.filters import CatalogFilters, FilterPrograms
from tests.catalogs import Catalog, make_items


def compiler(*values):
    return Catalog(make_items(rows=[{"a": value} for value in values])).layers.encoder.compiler


def test_each_segment_gets_its_own_program_whatever_tests_are_cached():
    compilers = compiler(1, 2), compiler(3, 2, 2)
    catalog = CatalogFilters(list(map(FilterPrograms, compilers)))
    for text in ["a = 2", "a = 2 OR a = 1", "a != 2 AND (a = 2 OR a > 1)", "a = 2 ", "a > 1", "a >= 1", ""]:
        assert list(map(list, catalog.programs(text))) == [one(text) for one in compilers]
    assert len(set(map(tuple, catalog.programs("a = 2")))) == 2


def test_the_cache_is_bounded_and_keeps_only_short_filters(monkeypatch):
    parsed, parse = [], filters.parse_filter
    monkeypatch.setattr(filters, "parse_filter", lambda text, kinds: parsed.append(text) or parse(text, kinds))
    monkeypatch.setattr(filters, "CACHED_FILTERS", 2)
    catalog, long = CatalogFilters([FilterPrograms(compiler(1))]), "a = 1".ljust(filters.LONGEST_CACHED_FILTER + 1)
    for text in ["a = 1", "a = 2", "a = 1", "a = 3", long, long, "a = 3", "a = 2"]:
        catalog.programs(text)
    assert parsed == ["a = 1", "a = 2", "a = 3", long, long, "a = 2"]
