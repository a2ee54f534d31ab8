"""Tokenises the config's `prompt`, so that a request's prompt is made from token ids alone.

A tokenizer splits a text at its added tokens before it does anything else, so the pieces between Semantic IDs have the
same tokens in every prompt. Not every tokenizer and template are so, and each pair is therefore tried.
"""

import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from silvergrace.config import PromptConfig
from silvergrace.errors import InputError
from silvergrace.layers.codec.prompt import PromptTemplate
from silvergrace.limits import MAX_PROMPT
from silvergrace.publish.pretrained.saved_model import SavedModel
from silvergrace.text.messages import shown

log = logging.getLogger("silvergrace")

LONGEST_T5 = 4096  # as the reference of its bias takes memory by the square
LEAST_START = 8  # fewer tokens are read again sooner than they are attended to apart


def build_template(
    saved: SavedModel, tokenizer: Any | None, config: PromptConfig, used: list[np.ndarray]
) -> PromptTemplate:
    """The template for Semantic IDs that have the tokens `used` at each level."""
    causal, levels = saved.kind != "t5", len(used)
    longest = min(saved.config.max_position_embeddings - levels + 1, MAX_PROMPT) if causal else LONGEST_T5
    template = PromptTemplate([], [], [], [], config.max_items, [], saved.config.vocab_size, longest)
    if tokenizer is not None:
        _tokenise(template, tokenizer, config, used)
        _warn_of_special_tokens(template, tokenizer, causal)
    elif config != PromptConfig(max_items=config.max_items):
        raise InputError(
            f"the config, section [prompt]: {saved.name} has no tokenizer, so it can read no text. Save its tokenizer "
            "there, or set only max_items. A request can give any other prompt as prompt_ids."
        )
    if not template.empty:  # a model predicts nothing from no token
        template.empty = [saved.special_token(*(("bos", "eos", "pad") if causal else ("eos", "pad"))) or 0]
    if (token := max(template.empty + template.opening + template.between + template.closing)) >= template.vocabulary:
        raise InputError(
            f"the config, section [prompt]: it has the token {token}, and {saved.name} has {template.vocabulary:,} "
            "embeddings. Call resize_token_embeddings after adding tokens."
        )
    if (most := template.most_tokens(levels)) > longest:
        raise InputError(
            f"the config, prompt.max_items: {config.max_items} items make a prompt of {most:,} tokens, and "
            f"{saved.name} can be given {longest:,}. Lower it."
        )
    if causal and len(template.opening) >= LEAST_START:
        template.start = list(template.opening)
    return template


def token_names(tokenizer: Any) -> dict[int, str]:
    """Each token as a table spells it. `convert_ids_to_tokens` would give an added one as the normalizer leaves it."""
    return {token: name for name, token in tokenizer.get_vocab().items()}


def prompt_text(names: Mapping[int, str], config: PromptConfig, history: list[list[int]]) -> str:
    """The filled-in text for the tokens of a history's items."""
    items = (config.item.replace("{sid}", "".join(names[token] for token in sid)) for sid in history)
    return config.text.replace("{history}", config.separator.join(items))


def _tokenise(template: PromptTemplate, tokenizer: Any, config: PromptConfig, used: list[np.ndarray]) -> None:
    names = token_names(tokenizer)

    def ids_of(history: list[list[int]]) -> list[int]:
        return tokenizer(prompt_text(names, config, history), verbose=False)["input_ids"]

    template.empty = ids_of([])
    sid = [int(tokens[np.isin(tokens, template.empty).argmin()]) for tokens in used]  # not one of the template's own
    one, two = ids_of([sid]), ids_of([sid, sid])
    first = next((at for at in range(len(one)) if one[at : at + len(sid)] == sid), 0)
    template.opening, template.closing = one[:first], one[first + len(sid) :]
    template.between = two[first + len(sid) : len(two) - len(template.closing) - len(sid)]
    for history in _trials(used, config.max_items):
        if template.fill(history) != ids_of(history):
            raise InputError(
                f"the config, section [prompt]: the tokenizer does not keep the tokens of Semantic IDs apart from the "
                f"text around them in {shown(prompt_text(names, config, history))}. Add them with add_tokens, each as "
                "an AddedToken with normalized=False, and train the model so."
            )


def _warn_of_special_tokens(template: PromptTemplate, tokenizer: Any, causal: bool) -> None:
    """Names what the tokenizer adds to a prompt that training seldom has. It stays, as some training does."""
    if template.opening[:2] == [tokenizer.bos_token_id] * 2:
        log.warning(
            "Prompts begin with %s twice, as the tokenizer adds one. Unless they did in training, take it out of "
            "prompt.text.",
            tokenizer.bos_token,
        )
    if causal and template.closing[-1:] == [tokenizer.eos_token_id]:
        log.warning(
            "Prompts end with %s, so a Semantic ID is predicted after the end of a text. Unless it was in training, "
            "take it out of prompt.text, or save a tokenizer that does not add it.",
            tokenizer.eos_token,
        )


def _trials(used: list[np.ndarray], most: int) -> Iterator[list[list[int]]]:
    """Some short histories, and then long ones that between them have every token."""
    count = max(*map(len, used), min(most, 64))
    sids = np.stack([np.resize(tokens, count) for tokens in used], 1).tolist()
    for size, first in itertools.product(range(1, min(most, 3) + 1), range(0, count, count // 8 + 1)):
        yield sids[first : first + size]
    yield from (sids[first : first + most] for first in range(0, count, most))
