"""`excluding` of the scripted codec, over arrays."""

from array import array

from silvergrace.layers.codec.owners import check_owner_column, exclusion_header, owner_fields
from silvergrace.request.parsing import Request
from silvergrace.runtime.encoding.filters import FilterPrograms


def excluded_owners(request: Request, columns: list[str] | None) -> list[tuple[str, list[str]]]:
    """Each column in which the request excludes some values, and those. It must be among the `columns`, if given."""
    owners = []
    for field, column in owner_fields():
        if keys := getattr(request, field):
            if columns is not None:
                check_owner_column(field, column, columns)
            owners.append((column, keys))
    return owners


def without_owners(program: "array[int]", segment: FilterPrograms, owners: list[tuple[str, list[str]]]) -> "array[int]":
    """A segment's program, for only the items that have none of these owners. `program` stays as it is."""
    code = program[1:]
    for name, keys in owners:
        if name in segment.names and len(
            codes := segment.tables.known_codes(column := segment.names.index(name), keys)
        ):
            codes.sort()
            code.extend(exclusion_header(not code, column, len(codes), int(codes[0]), int(codes[-1])))
            code.frombytes(codes.tobytes())
    return array("i", [1 + len(code)]) + code if code else code
