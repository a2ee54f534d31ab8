"""How a template makes a prompt, for both codecs."""

from silvergrace.errors import InputError


class PromptRules:
    """The methods of a `PromptTemplate`, which describes these fields."""

    empty: list[int]
    opening: list[int]
    between: list[int]
    closing: list[int]
    max_items: int
    start: list[int]
    vocabulary: int
    longest: int

    def fill(self, sids: list[list[int]]) -> list[int]:
        """The prompt for the tokens of these items."""
        if len(sids) == 0:
            return self.empty.copy()
        ids = self.opening + sids[0]
        for sid in sids[1:]:
            ids += self.between
            ids += sid
        return ids + self.closing

    def check(self, ids: list[int]) -> None:
        """Refuses a request's `prompt_ids` that the model cannot read."""
        if len(ids) == 0 or len(ids) > self.longest:
            raise InputError(f"field prompt_ids: expected from 1 to {self.longest} tokens, not {len(ids)}.")
        if min(ids) < 0 or max(ids) >= self.vocabulary:
            raise InputError(
                f"field prompt_ids: the model's tokens run from 0 to {self.vocabulary - 1}, and these from {min(ids)} "
                f"to {max(ids)}. Use the model's own tokenizer."
            )

    def encode(self, ids: list[int]) -> list[int]:
        """A prompt as a batch has it: how many tokens of `start` it begins with, and then the rest, at least one."""
        shared, most = 0, min(len(self.start), len(ids) - 1)
        while shared < most and ids[shared] == self.start[shared]:
            shared += 1
        return [shared] + ids[shared:]

    def most_tokens(self, levels: int) -> int:
        """The length of the longest prompt that `fill` gives."""
        items = self.max_items * (levels + len(self.between)) - len(self.between)
        return max(len(self.opening) + items + len(self.closing), len(self.empty))
