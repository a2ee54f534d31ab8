"""A `Config` from a TOML file or a mapping. Nothing here knows the settings: they are read off the dataclasses."""

import dataclasses
import functools
import os
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_args, get_origin, get_type_hints

import msgspec
from msgspec import inspect

from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.rules.values import fold
from silvergrace.text.charsets import read_short_text
from silvergrace.text.messages import shown, suggest

P = ParamSpec("P")
R = TypeVar("R")
ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config | None

_TWICE = "this is given twice, as keys ignore case. Keep one."


def load_config(source: ConfigSource, base: Config | None = None) -> Config:
    """Reads and checks a config. Settings that are left out keep their values in `base`, or else their defaults."""
    if source is None:
        return base or Config()
    if isinstance(source, Config):  # a dataclass checks nothing when it is built
        source = config_to_dict(source)
    if isinstance(source, Mapping):
        name, settings = "the config", source
    elif isinstance(source, str | os.PathLike):
        name, settings = str(source), _read_toml(Path(source))
    else:
        raise InputError(f"config must be the path of a TOML file or a mapping, not {type(source).__name__}.")
    try:
        return _section(settings, Config, "", base)
    except InputError as error:
        raise InputError(f"{name}, {error}") from None


def naming_the_config(function: Callable[P, R]) -> Callable[P, R]:
    """Puts the path of the argument `config`, if it is a file, where an error says "the config"."""

    @functools.wraps(function)
    def naming(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except InputError as error:
            if isinstance(path := kwargs.get("config"), str | os.PathLike):
                error.args = (re.sub(r"\bthe config\b", lambda _: str(path), str(error)),)
            raise

    return naming


def config_to_dict(config: Config) -> dict[str, Any]:
    """Every setting, in JSON's types. `load_config` reads it back."""
    return msgspec.json.decode(msgspec.json.encode(config))


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = read_short_text(file, str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}. Check the path given as --config.") from None
    try:
        return tomllib.loads(b"\n".join(text.splitlines()).decode())
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path}: this is not valid TOML: {error}. Write sections as [index], settings as lists = 64, and text in "
            "straight double quotes; use plain spaces."
        ) from None
    except (ValueError, RecursionError):
        raise InputError(f"{path}: this TOML is nested too deeply, or has an integer of thousands of digits.") from None


def _convert(value: Any, kind: Any, key: str, base: Any = None) -> Any:
    """Checks one setting, section or table. msgspec alone would ignore unknown fields, and not name a table's keys."""
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        return _section(value, kind, key, base)
    if get_origin(kind) is dict and isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        counts = Counter(fold(name.strip()) for name in value)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise InputError(f"key {key}.{repeated[0]}: {_TWICE}")
        kept = {name: entry for name, entry in (base or {}).items() if fold(name.strip()) not in counts}
        literal = key == "columns.lists"  # where empty text is a setting of its own: it keeps a column as text
        given = {
            name: one for name, one in value.items() if base is None or not _resets(one) or (literal and one == "")
        }
        return kept | {name: _convert(entry, get_args(kind)[1], f"{key}.{name}") for name, entry in given.items()}
    try:
        return msgspec.convert(value.tolist() if hasattr(value, "tolist") else value, kind)
    except msgspec.ValidationError:
        raise InputError(f"key {key}: expected {_describe(inspect.type_info(kind))}, not {shown(value)}.") from None


def _section(settings: Mapping[str, Any], kind: type, key: str, base: Any) -> Any:
    kinds = get_type_hints(kind, include_extras=True)
    prefix = f"{key}." if key else ""
    values = {}
    for written, value in settings.items():
        name = str(written).strip().lower()
        if name in values:
            raise InputError(f"key {prefix}{written}: {_TWICE}")
        if name not in kinds:
            sections = [f"[{title}]" for title, section in config_to_dict(Config()).items() if name in section]
            sections = [] if f"{name}s" in kinds else sections  # as `columns.item` is not `prompt.item`
            advice = f"It belongs under {' or '.join(sections)}." if sections else suggest(name, kinds)
            raise InputError(f"key {prefix}{written}: there is no such setting. {advice}")
        if base is not None and _resets(value):
            values[name] = getattr(kind(), name)
        else:
            values[name] = _convert(value, kinds[name], prefix + name, getattr(base, name, None))
    try:
        return kind(**values) if base is None else dataclasses.replace(base, **values)
    except (TypeError, ValueError) as error:  # a section's own check of how its settings go together
        raise InputError(f"{f'section [{key}]' if key else 'across sections'}: {error}") from None


def _resets(value: Any) -> bool:
    """Whether it takes a setting of the base away. TOML has no null, so empty text does."""
    return value is None or (isinstance(value, str) and not value)


def _describe(kind: inspect.Type) -> str:
    """What a setting accepts, in words."""
    match kind:
        case inspect.UnionType():
            return " or ".join(_describe(one) for one in kind.types if not isinstance(one, inspect.NoneType))
        case inspect.LiteralType():
            return "one of " + ", ".join(map(repr, kind.values))
        case inspect.IntType() | inspect.FloatType():
            limits = {"at least": kind.ge, "above": kind.gt, "at most": kind.le, "below": kind.lt}
            bounds = " and ".join(f"{word} {limit:,}" for word, limit in limits.items() if limit is not None)
            noun = "an integer" if isinstance(kind, inspect.IntType) else "a number"
            return f"{noun} that is {bounds}" if bounds else noun
        case inspect.CollectionType():
            return f"a {'non-empty ' if kind.min_length else ''}list, each entry {_describe(kind.item_type)}"
        case inspect.BoolType():
            return "true or false"
        case inspect.StrType():
            return "text in quotes"
        case _:
            return "a table of settings"
