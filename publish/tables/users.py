"""The users table."""

from silvergrace.catalog.reader.attributes import read_attribute
from silvergrace.catalog.reader.ids import note_repeats, read_key_column
from silvergrace.config import Config
from silvergrace.publish.tables.columns import Users
from silvergrace.publish.tables.source import Source, open_table
from silvergrace.rules.kinds import has_spellings
from silvergrace.rules.values import fold


def read_users(source: Source, config: Config | None = None) -> Users:
    """Read the users' attributes, and hold them to the types that the config declares."""
    config = config or Config()
    table = open_table(source, "users", ["user_id"], config.columns.users, config.columns.marks(config.columns.users))
    key = table.pop("user_id")
    with key.sheet.problems.noted():
        ids = read_key_column(key, cut_points=True)  # in any format, as they are only joined to the events'
        note_repeats(key, ids)
    kinds = {fold(name): kind for name, kind in config.user_attributes.items()}
    attributes = {}
    for name, column in table.items():
        with key.sheet.problems.noted():
            attributes[name] = read_attribute(name, column, config.user_type(name))
    key.sheet.raise_problems()
    return Users(ids, attributes, key.sheet.name, {name: kind for name, kind in kinds.items() if has_spellings(kind)})
