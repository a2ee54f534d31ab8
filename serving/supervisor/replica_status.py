"""What a replica tells the others of itself, and what `GET /replicas` makes of that."""

import functools
from typing import NamedTuple

import msgspec
from msgspec import Struct

from silvergrace.live.times import iso_time
from silvergrace.serving.storage.interface import Contact, Roster
from silvergrace.serving.storage.model_repository import version_order


class WarmVersion(Struct, frozen=True):
    """A version that a worker holds."""

    model: str
    version: str
    model_version: str
    after: int  # as in its `VersionTimes`

    @property
    def key(self) -> tuple[str, str]:
        return self.model, self.version


class Status(Struct):
    """A replica's check-in."""

    ready: bool
    applied: dict[str, int]  # the number of the last commit to each partition that it has followed
    defaults: dict[str, str]
    warm: list[WarmVersion]
    proposals: dict[str, WarmVersion]  # the versions that it asks all to warm, by a random id
    refusals: dict[str, str]  # why it cannot warm those of others' proposals


class Replica(NamedTuple):
    """A host of the roster."""

    contact: Contact
    status: Status

    @classmethod
    def all_of(cls, roster: Roster) -> list["Replica"]:
        return [cls(contact, _decode(contact.status)) for contact in roster.contacts]

    def lag(self, numbers: dict[str, int]) -> int:
        """How many commits it has yet to follow, up to these."""
        return sum(max(0, number - self.status.applied.get(partition, 0)) for partition, number in numbers.items())

    def holds(self, key: tuple[str, str]) -> WarmVersion | None:
        return next((one for one in self.status.warm if one.key == key), None)


_decode = functools.partial(msgspec.json.decode, type=Status)


class ModelVersions(Struct):
    """One model's versions on a replica."""

    default: str | None
    warm: list[str]


class ReplicaReport(Struct):
    """A replica, as of its last contact with the state."""

    id: str
    this: bool  # whether it is the one that answers
    live: bool
    ready: bool
    lag: int  # the changes that it has yet to apply
    last_contact: str
    silent_seconds: float
    versions: dict[str, ModelVersions]


class ReplicaList(Struct):
    """The replicas that are live, and those that died in the last hour."""

    replicas: list[ReplicaReport]


def report(roster: Roster, this: str, now: int) -> ReplicaList:
    reports = []
    for replica in Replica.all_of(roster):
        (id, age, *_), status, versions = replica.contact, replica.status, dict[str, ModelVersions]()
        for one in sorted(status.warm, key=lambda one: (one.model, version_order(one.version))):
            versions.setdefault(one.model, ModelVersions(status.defaults.get(one.model), [])).warm.append(one.version)
        contact = iso_time(now - round(age * 10**6)), round(age, 3)
        lag, live = replica.lag(roster.numbers), replica.contact.live
        reports.append(ReplicaReport(id, id == this, live, live and status.ready, lag, *contact, versions))
    return ReplicaList(reports)
