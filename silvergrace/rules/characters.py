"""Characters, counted alike in Python and in TorchScript, where a string is UTF-8 bytes. A unit is one of either."""

from silvergrace.machine import torchscript


def spaces() -> list[str]:
    # Computed, because torch.jit.load cannot read back a constant that holds a carriage return.
    return [" "] + [chr(code) for code in range(9, 14)]


def length(text: str) -> int:
    if not torchscript.is_scripting():
        return len(text)
    return len(text) - sum([text.count(chr(continuation)) for continuation in range(0x80, 0xC0)])


def is_longer(text: str, most: int) -> bool:
    units = len(text)
    return units > most and (units > 4 * most or length(text) > most)


def characters(text: str) -> list[str]:
    if not torchscript.is_scripting():
        return list(text)
    found: list[str] = []
    for unit in list(text):
        found.append(found.pop() + unit if (ord(unit) & 0xC0) == 0x80 else unit)
    return found


def code_point(character: str) -> int:
    if not torchscript.is_scripting():
        return ord(character)
    units = [ord(unit) for unit in list(character)]
    code = units[0] if len(units) == 1 else units[0] & (0x7F >> len(units))
    for unit in units[1:]:
        code = (code << 6) | (unit & 0x3F)
    return code


def trim(text: str) -> str:
    """Text without the white space around it, as Python's `strip` and Arrow's `utf8_trim_whitespace` know it."""
    if not torchscript.is_scripting():
        return text.strip()
    if text == "" or (32 < ord(text[0]) < 0xC2 and 32 < ord(text[-1]) < 0x80):
        return text
    found = characters(text)
    kept = [0 if _is_space(code_point(one)) else 1 for one in found]  # the interpreter fails on two `while` loops here
    if 1 not in kept:
        return ""
    return "".join(found[kept.index(1) : len(kept) - kept[::-1].index(1)])


def _is_space(code: int) -> bool:
    in_range = 9 <= code <= 13 or 0x1C <= code <= 0x20 or 0x2000 <= code <= 0x200A
    return in_range or code in [0x85, 0xA0, 0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000]


def code_name(code: int) -> str:
    return "U+" + hex(code)[2:].upper().rjust(4, "0")
