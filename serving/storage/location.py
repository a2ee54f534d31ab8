"""Where a state is: in a folder, or in the database that a URL names."""

import dataclasses
import os
import re
from pathlib import Path

from silvergrace.errors import InputError

_FORM = "postgresql://user@host:port/database"
# What is not taken for a folder, though it could be one: its host would lack the pauses, and show the password.
_ADDRESS = re.compile(
    r"://|password\s*=|^[^\w/]*postgres(ql)?(:|//)|^[^/:]*:[^/]*@"
    r"|^[^\w/]*(host|hostaddr|port|dbname|user|service|sslmode)\s*=\s*\S*\s+\w+\s*=",
    re.IGNORECASE,
)
_PASSWORD = re.compile(r"password\s*=", re.IGNORECASE)
_HOST = r"(\[[^]@]*\]|[^:@/?,\[]*)(:[0-9]*)?"
# libpq ends the password at the first @ or /. If that is a part of it, its messages quote the rest as a host or a port.
_URL = re.compile(
    r"(?P<scheme>postgres(ql)?://)((?P<user>[^:@/?]*)(:[^@/]*)?@)?"
    rf"(?P<place>{_HOST}(,{_HOST})*(/[^@?]*)?)(\?[^@]*)?"
)


@dataclasses.dataclass(frozen=True, repr=False)
class DatabaseUrl:
    """A PostgreSQL URL. It is shown without its password and its parameters."""

    secret: str  # the whole of it
    shown: str

    def __repr__(self) -> str:
        return self.shown


Location = Path | DatabaseUrl


def parse_location(given: str | bytes | Location) -> Location:
    """Reads what `--state` was given. Its errors quote nothing, as that may hold a password."""
    if isinstance(given, DatabaseUrl):
        return given
    if not (text := os.fsdecode(given)).strip():  # as from a variable that is not set
        raise InputError(f"the state is empty. Give a folder, or a URL of the form {_FORM}.")
    if not _ADDRESS.search(text):
        return Path(text)
    match = _URL.fullmatch(text)
    if not match or not text.isprintable() or _PASSWORD.search(text, 0, match.end("place")):
        raise InputError(
            f"the state is neither a folder nor a URL of the form {_FORM}, with no quotes or spaces around it. In a "
            "password or a parameter, write @ as %40, / as %2F and % as %25, or give the password in PGPASSWORD."
        )
    return DatabaseUrl(text, f"{match['scheme']}{match['user'] + '@' if match['user'] else ''}{match['place']}")


def encode_location(location: Location) -> bytes:
    """A location for `parse_location` in another process. Send it over a socket, and never in a command line."""
    return os.fsencode(location.secret if isinstance(location, DatabaseUrl) else location)
