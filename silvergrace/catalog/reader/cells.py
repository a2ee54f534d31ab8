"""Operations on an Arrow array of cells that the readers share, and their conversion to canonical keys."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.rules.canonical import canonicalize

TEXT = pa.large_string()
INTEGER, DECIMAL = r"-?(0|[1-9]\d*)", r"-?\d+(\.\d+)?"  # patterns; 007 is a code, and no INTEGER


def flags(mask: pa.Array) -> np.ndarray:
    """Arrow's booleans as numpy's, with null as false."""
    return mask.fill_null(False).to_numpy(zero_copy_only=False)


def matches(text: pa.Array, pattern: str) -> pa.Array:
    """Whether each cell matches as a whole; null for a null cell."""
    return pc.match_substring_regex(text, f"(?s)^(?:{pattern})$")


def all_match(text: pa.Array, pattern: str) -> bool:
    """Whether there are cells that are not null, and all of them match."""
    if matches(text.slice(0, 64), pattern).false_count:  # spares most columns the full pass
        return False
    return text.null_count < len(text) and not matches(text, pattern).false_count


def has_character(text: pa.Array, character: str) -> bool:
    """Whether some cell has this ASCII character. It is a quick look at the bytes, to spare a slower one at cells."""
    return bool((_bytes_of(text) == ord(character)).any())


def trimmed(text: pa.Array) -> pa.Array:
    """The cells without the white space around them."""
    if _bytes_of(text).view(np.int8).min(initial=127) > ord(" "):  # ASCII with no space in it, as most ids are
        return text
    return pc.utf8_trim_whitespace(text)


def _bytes_of(text: pa.LargeStringArray) -> np.ndarray:
    _, offsets, data = text.buffers()
    if not len(text) or data is None:
        return np.zeros(0, np.uint8)
    bounds = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
    return np.frombuffer(data, np.uint8)[bounds[0] : bounds[-1]]


def replaced(text: pa.Array, mask: pa.Array, change: Callable[[pa.Array], pa.Array | Sequence[str]]) -> pa.Array:
    """`text` with `change` applied to the cells under `mask`, which are usually few."""
    if not mask.true_count:
        return text
    mask = mask.fill_null(False)
    changed = change(text.filter(mask))
    return pc.replace_with_mask(text, mask, changed if isinstance(changed, pa.Array) else pa.array(changed, TEXT))


def nulled(cells: pa.Array, mask: pa.Array) -> pa.Array:
    """`cells` with null under `mask`."""
    return pc.if_else(mask, pa.scalar(None, cells.type), cells) if mask.true_count else cells


def without_nan(cells: pa.Array) -> pa.Array:
    """The cells with null for NaN, which is how pandas writes it."""
    return nulled(cells, pc.is_nan(cells)) if pa.types.is_floating(cells.type) else cells


def is_list(cells: pa.Array) -> bool:
    return isinstance(
        cells, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray | pa.ListViewArray | pa.LargeListViewArray
    ) and not pa.types.is_map(cells.type)


def offsets_from(counts: np.ndarray) -> np.ndarray:
    """Where each of some runs of these lengths starts, and then where the last ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def offsets_of(lists: pa.Array) -> np.ndarray:
    """Where each list starts in `lists.flatten()`, as int64 [rows + 1]."""
    return offsets_from(pc.list_value_length(lists).fill_null(0).to_numpy())


def rows_of(offsets: np.ndarray, elements: np.ndarray) -> np.ndarray:
    """Whether each list holds one of the `elements`, which is a mask over the flattened lists."""
    rows = np.zeros(len(offsets) - 1, bool)
    rows[np.searchsorted(offsets, np.flatnonzero(elements), side="right") - 1] = True
    return rows


def repeats(codes: np.ndarray) -> np.ndarray:
    """Whether each of a dictionary's codes has come before. A new value gets the next code."""
    return np.diff(np.maximum.accumulate(codes), prepend=-1) == 0


def as_keys(values: pa.Array) -> pa.LargeStringArray:
    """What `canonicalize` gives for each value, where text is trimmed already. Arrow does the usual ones."""
    if pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
        return plain_numbers(values.cast(TEXT), shortest=pa.types.is_floating(values.type))
    text = values.cast(TEXT)
    if pa.types.is_timestamp(values.type) or pa.types.is_time(values.type):  # the same text whatever its unit
        return pc.replace_substring_regex(text, r"(?:\.|(\.\d*[1-9]))0+($|[Z+-])", r"\1\2")
    # Text made only of characters below the combining accents is in NFC already.
    accented = pc.match_substring_regex(text, r"[^\x00-\x{2ff}]")
    return replaced(text, accented, lambda some: [canonicalize(value) for value in some.to_pylist()])


def plain_numbers(text: pa.Array, shortest: bool = False) -> pa.LargeStringArray:
    """Numbers as keys: integers with every digit, and the rest as float64. `shortest` says that Arrow printed them."""
    if not shortest:
        text = pc.replace_substring_regex(text, r"\.0+$", "")
        text = replaced(text, pc.invert(matches(text, r"-?\d+")), _through_float)
    text = replaced(
        text, pc.match_substring(text, "e"), lambda some: [canonicalize(float(one)) for one in some.to_pylist()]
    )
    return pc.if_else(pc.equal(text, "-0"), pa.scalar("0", TEXT), text)


def _through_float(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"^-?$", "0").cast(pa.float64()).cast(TEXT)  # ".0" has lost all its digits
