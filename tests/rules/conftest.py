import pytest
import torch

from silvergrace.rules.parser import Rule, parse
from tests.scripting import reloaded


class Parser(torch.nn.Module):
    def forward(self, text: str, kinds: dict[str, str] | None = None) -> Rule:
        return parse(text, kinds)


@pytest.fixture(scope="session")
def scripted():
    return reloaded(Parser())
