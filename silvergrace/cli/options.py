"""The arguments and options that several commands take, and how ranks read them."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

Model = Annotated[Path, Argument(metavar="MODEL", help="A file that publish wrote.", show_default=False)]
Device = Annotated[
    str | None, Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N. By default, the GPU if there is one.")
]
State = Annotated[
    str | None, Option("--state", metavar="DIR|URL", help="Apply the pauses and edits in this host's state.")
]
Name = Annotated[
    str | None, Option("--name", metavar="NAME", help="The model's name in the state. By default, its path tells.")
]


class RankedCommand(TyperCommand):
    """A command that torchrun may start several times. Only a machine's first rank reports bad arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception:  # typer does not export the class of its usage errors
            if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
                raise typer.Exit from None
            raise
