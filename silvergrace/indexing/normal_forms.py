"""The normal forms of a column's values, for the types that have several spellings of one."""

import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.catalog.columns import Attribute
from silvergrace.catalog.reader.cells import TEXT, replaced
from silvergrace.rules.kinds import has_spellings, normal_form


def forms_of(values: pa.LargeStringArray, kind: str) -> pa.LargeStringArray:
    def one_by_one(some: pa.Array) -> pa.Array:
        return pa.array([normal_form(value, kind) for value in some.to_pylist()], TEXT)

    if kind == "caseless":
        return replaced(pc.ascii_lower(values), pc.invert(pc.string_is_ascii(values)), one_by_one)
    return one_by_one(values)


def in_normal_forms(column: Attribute, kind: str) -> Attribute:
    """The column with one value for all the spellings of each, if its type has several."""
    if not has_spellings(kind):
        return column
    forms = forms_of(column.values, kind).dictionary_encode()
    return Attribute(forms.dictionary, forms.indices.to_numpy()[column.codes], column.offsets, column.present)
