"""The versions, defaults and experiments in a state. They are few, so a host reads them whole."""

from typing import NamedTuple

from silvergrace.serving.storage.interface import Connection
from silvergrace.serving.storage.model_repository import version_order

UNLOADED = ""  # as a default: the model's last version was unloaded

_SET_DEFAULT = "INSERT INTO defaults VALUES (?, ?) ON CONFLICT (model) DO UPDATE SET version = excluded.version"
_NOTE_SWITCH = "INSERT INTO switches VALUES (?, ?) ON CONFLICT (model) DO UPDATE SET began = excluded.began"


class Choices(NamedTuple):
    """One moment of the partition STATE."""

    loaded: frozenset[tuple[str, str]] = frozenset()  # models and their versions
    defaults: dict[str, str] = {}  # noqa: RUF012
    switches: dict[str, int] = {}  # noqa: RUF012
    experiments: tuple[str, ...] = ()  # their definitions

    @classmethod
    def read(cls, database: Connection) -> "Choices":
        return cls(
            frozenset(database.execute("SELECT model, version FROM loaded")),
            dict(database.execute("SELECT model, version FROM defaults").fetchall()),
            dict(database.execute("SELECT model, began FROM switches").fetchall()),
            tuple(text for (text,) in database.execute("SELECT definition FROM experiments ORDER BY id")),
        )

    def versions(self, name: str) -> list[str]:
        """A model's loaded versions, highest first."""
        if self.defaults.get(name) == UNLOADED:
            return []
        return sorted((version for model, version in self.loaded if model == name), key=version_order, reverse=True)

    def default(self, name: str) -> str | None:
        return self.defaults.get(name) or next(iter(self.versions(name)), None)


def remember(database: Connection, name: str, version: str, as_default: bool = False) -> None:
    database.execute("INSERT INTO loaded VALUES (?, ?) ON CONFLICT DO NOTHING", (name, version))
    if as_default:
        database.execute(_SET_DEFAULT, (name, version))


def note_switch(database: Connection, name: str, began: int) -> None:
    database.execute(_NOTE_SWITCH, (name, began))


def forget(database: Connection, name: str, version: str, is_last: bool = False) -> None:
    database.execute("DELETE FROM loaded WHERE model = ? AND version = ?", (name, version))
    if is_last:
        database.execute(_SET_DEFAULT, (name, UNLOADED))
