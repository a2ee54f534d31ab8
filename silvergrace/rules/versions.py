"""Versions, as text that sorts as they do. All of this is scriptable."""

from silvergrace import limits
from silvergrace.rules.values import fold, is_digits


def version_key(text: str) -> str:
    """A key that equal versions share, and that sorts in their order. It is "" for text that is no version.

    A version is numbers between points, after any `v`. As in Semantic Versioning, `4.10-beta` comes before `4.10`,
    and `4.10+77` equals it. The numbers stay text, so they may be of any size.
    """
    if len(text) > limits.MAX_NAME or fold(text).strip("0123456789abcdefghijklmnopqrstuvwxyz.+-") != "":
        return ""
    named, plus, build = fold(text[1:] if text[:1] in ["v", "V"] else text).partition("+")
    release, dash, label = named.partition("-")
    parts = release.split(".")
    if not all([is_digits(part) for part in parts]) or (plus != "" and build == "") or (dash != "" and label == ""):
        return ""
    key, zeros = "", ""  # those at the end count for nothing
    for part in parts:
        zeros += "p" + _number_key(part)
        if part.lstrip("0") != "":
            key, zeros = key + zeros, ""
    return key + "b" if dash == "" else key + "a" + _label_key(label)


def _number_key(digits: str) -> str:
    significant = digits.lstrip("0")
    return str(len(significant)).zfill(3) + significant


def _label_key(label: str) -> str:
    """The runs of digits and of letters in a pre-release's label, so that `beta9` comes before `beta10`."""
    spaced, last = "", ""
    for unit in list(label.replace("-", ".")):
        spaced += unit if is_digits(unit) == is_digits(last) else "." + unit
        last = unit
    key = ""
    for run in spaced.split("."):
        if run != "":
            key += "0" + _number_key(run) if is_digits(run) else "1" + run + "!"
    return key


def key_after(key: str) -> str:
    """Text that sorts after a key, and before every greater one."""
    return key + " "


def names_a_version(name: str) -> bool:
    """Whether a folded name is one such as `app_version`, `appversion`, `sdk_ver` or `ios`, and not `conversion`."""
    spaced = name
    for mark in list("-. "):
        spaced = spaced.replace(mark, "_")
    for suffix in ["name", "number", "num", "string", "str", "min", "max"]:
        if spaced.endswith(suffix):
            spaced = spaced[: len(spaced) - len(suffix)]
    last = spaced.rstrip("_0123456789").rpartition("_")[2]
    if last.endswith("version"):
        return not last.endswith("conversion") and last not in ["aversion", "diversion", "inversion", "reversion"]
    if spaced.strip("_") in ["api", "app", "build", "release", "os", "android", "ios", "macos"]:
        return True  # but not `bid_ios`
    return last in ["ver", "versions", "semver", "firmware", "sdk"] or spaced in ["app_release", "os_release"]
