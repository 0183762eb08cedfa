"""The arguments that commands share."""

from typing import Annotated

import typer

from megarl.config.load import bundled_recipes

Recipe = Annotated[
    str,
    typer.Argument(
        metavar="CONFIG", help=f"A YAML file, or a bundled recipe: {', '.join(bundled_recipes())}."
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[SECTION.KEY=VALUE]...", help="Settings that override the recipe's."),
]
Nproc = Annotated[
    int | None,
    typer.Option(
        min=1, help="Start this many ranks, one for each GPU. In training, rollout.gpus adds more."
    ),
]
Ray = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Place the ranks on a Ray cluster instead of this machine: its HOST:PORT, auto for "
        "the running one, or local for a private one.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]
