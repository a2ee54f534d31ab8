"""The parser's error messages. Positions are worked out only here, as most rules have nothing wrong."""

from silvergrace.machine import torchscript
from silvergrace.rules.characters import characters, code_name, code_point, length, spaces
from silvergrace.rules.lookalikes import curly_quote_in, is_invisible, lookalike
from silvergrace.rules.values import is_digits


def show(token: str) -> str:
    """A token as a message quotes it: short, and on one line."""
    return _wording(len(token)).show(token)


def locate(text: str, tokens: list[str], at: int, problem: str, guess: bool = True) -> str:
    """The message for a problem with `tokens[at]`. With `guess`, a lookalike next to it is taken for the cause."""
    return _wording(at).locate(text, tokens, at, problem, guess)


@torchscript.interface
class _Opaque:
    """Keeps TorchScript from copying `_Wording` into each of the parser's refusals, which takes half a minute."""

    def show(self, token: str) -> str:  # type: ignore[empty-body]
        pass

    def locate(self, text: str, tokens: list[str], at: int, problem: str, guess: bool) -> str:  # type: ignore[empty-body]
        pass


def _wording(anything: int) -> _Opaque:
    wordings: list[_Opaque] = [_Wording()]  # type: ignore[list-item]
    return wordings[anything % len(wordings)]  # a constant index would be seen through


class _Wording:
    def __init__(self) -> None:
        self.longest = 40  # characters of a token

    def show(self, token: str) -> str:
        if token == "":
            return "the end of the rule"
        found, kept = characters(token[: 5 * self.longest]), ""
        for character in found[: self.longest]:
            code = code_point(character)
            kept += f"<{code_name(code)}>" if is_invisible(code) else character
        return kept + "..." if len(found) > self.longest else kept

    def locate(self, text: str, tokens: list[str], at: int, problem: str, guess: bool) -> str:
        if guess:
            at, problem = _likeliest_cause(tokens, at, problem)
        return f"character {length(text[: _offset(text, tokens, at)]) + 1} of the rule: {problem}"


def _likeliest_cause(tokens: list[str], at: int, problem: str) -> tuple[int, str]:
    for near in range(at, min(at + 2, len(tokens))):
        fault = "" if tokens[near][:1] in ["'", '"', "`"] else lookalike(tokens[near])
        if fault != "":
            return near, fault
    for near in range(max(at - 1, 0), at + 1):
        quote = curly_quote_in(tokens[near])
        if quote != "":
            return at, f"{problem} ({quote} is a curly quote, and only a straight one ends text)"
    if 0 < at < len(tokens) - 1 and tokens[at] == "," and is_digits(tokens[at - 1][-1:] + tokens[at + 1][:1]):
        return at, f"{problem} (write a number as in 1000.5, with no comma, and several as in IN (1, 2))"
    return at, problem


def _non_spaces(text: str) -> int:
    return len(text) - sum([text.count(space) for space in spaces()])


def _offset(text: str, tokens: list[str], at: int) -> int:
    """Where `tokens[at]` starts, in units. It bisects, as a loop over a long rule takes TorchScript seconds."""
    before, low, high = _non_spaces("".join(tokens[:at])), 0, len(text)
    while low < high:
        middle = (low + high) // 2
        count = _non_spaces(text[low : middle + 1])
        if count > before:
            high = middle
        else:
            before, low = before - count, middle + 1
    return low
