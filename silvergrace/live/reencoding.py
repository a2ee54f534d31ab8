"""Which edits have an item encoded again, and with what attributes, in a model that has `content.columns`.

It follows from the edit and the version alone, so a host that restarts gives every item the vector that it had.
"""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from silvergrace.catalog.rows import CONTENT, ItemContent, Values, content_value, same_values, split_cells
from silvergrace.layers.towers.item_encoder import ItemEncoder
from silvergrace.live.edits import Edit, MergedItem, PublishedRow
from silvergrace.live.times import VersionTimes


def followed_columns(encoder: ItemEncoder | None) -> list[str]:
    """The columns of which any change has an item encoded again, as the model reads no text, embedding or SID."""
    if encoder is None or encoder.content.source != "events" or not len(encoder.codebooks):
        return []
    return encoder.content.columns()


class ReencodingRule:
    """Revises merged items for one model. `titles` reads those of its published items."""

    def __init__(
        self, encoder: ItemEncoder | None, marks: dict[str, str], titles: Callable[[list[str]], dict[str, str]]
    ) -> None:
        self._names = [] if encoder is None else encoder.content.columns()
        self._follows, self._marks, self._titles = bool(followed_columns(encoder)), marks, titles

    def revise(
        self, item_id: str, merged: MergedItem, edit: Edit, published: PublishedRow, version: VersionTimes
    ) -> MergedItem:
        """The item with the content to encode, whose `attributes` are then all that the model reads."""
        if not self._names or (values := merged.served) is None:
            return merged
        content, moved = edit.content, self._names
        if content and merged.content is None and content_value(content.digest) != values[CONTENT]:  # it was replaced
            content = None
        if self._follows:
            content, encoded = content or ItemContent(0, self._titles([item_id]).get(item_id, "")), values
        elif content is None:
            return merged
        else:
            encoded = values | {name: value for name, value in content.attributes if name in merged.held}
            given = edit.cells[CONTENT].at
            if given <= version.after:  # so its publish encoded the table's row, which lacks only the edits that hold
                moved = [name for name in self._names if name in merged.held and edit.cells[name].at <= given]
        if merged.content is None and same_values(_only(encoded, moved), _only(published.indexed or {}, moved)):
            return merged
        read = tuple(split_cells(_only(encoded, self._names), self._marks).items())
        # The fresh segments keep an item's encoding for as long as this cell stays the same.
        cell = (*(values[CONTENT] or ()), repr(read))
        return merged._replace(values=values | {CONTENT: cell}, content=replace(content, attributes=read))


def _only(values: Values, names: Iterable[str]) -> Values:
    return {name: values.get(name) for name in names}
