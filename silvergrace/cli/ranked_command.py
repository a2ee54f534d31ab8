"""A command that torchrun may start several times at once."""

import os
from typing import Any

import typer
from typer.core import TyperCommand


class RankedCommand(TyperCommand):
    """The ranks of one machine have the same arguments, so only its first says what is wrong with them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception:  # typer does not export the class of its usage errors
            if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
                raise typer.Exit from None
            raise
