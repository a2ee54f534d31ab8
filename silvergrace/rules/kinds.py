"""The declared types whose values have several spellings: `version` and `caseless`. All of this is scriptable.

An index keeps each value as it was spelt, and compares the normal forms.
"""

from silvergrace.machine import torchscript
from silvergrace.rules.caseless import caseless_key
from silvergrace.rules.values import fold
from silvergrace.rules.versions import version_key


def has_spellings(kind: str) -> bool:
    return kind == "version" or kind == "caseless"


def is_text(kind: str) -> bool:
    """Whether values of a type are given back as text, even those such as 4.9."""
    return kind == "text" or has_spellings(kind)


def folded_kinds(declared: dict[str, str]) -> dict[str, str]:
    return {fold(name): kind for name, kind in declared.items()}


def no_version() -> str:
    """What sorts after the normal form of every version, and begins that of all other text."""
    return "~"


@torchscript.interface
class _OpaqueForms:
    """Keeps TorchScript from copying `_Forms` into each caller, which would double the time of a file's first calls."""

    def of(self, key: str, kind: str) -> str:  # type: ignore[empty-body]
        pass


class _Forms:
    def __init__(self) -> None:
        self.other = no_version()

    def of(self, key: str, kind: str) -> str:
        if kind == "version":
            found = version_key(key)
            return found if found != "" else self.other + key
        return caseless_key(key) if kind == "caseless" else key


def normal_form(key: str, kind: str) -> str:
    """What all spellings of a value share. An edit from before a column was declared may hold what is no version."""
    forms: list[_OpaqueForms] = [_Forms()]  # type: ignore[list-item]
    return forms[len(key) % len(forms)].of(key, kind)  # a constant index would be seen through


def is_version(key: str) -> bool:
    return normal_form(key, "version") < no_version()


def normal_forms(attributes: dict[str, list[str]], kinds: dict[str, str]) -> dict[str, list[str]]:
    """Those of the attributes that `kinds` names, in their normal forms."""
    found: dict[str, list[str]] = {}
    for name, kind in kinds.items():
        if name in attributes:
            found[name] = [normal_form(key, kind) for key in attributes[name]]
    return found
