"""The command line. Commands import torch only once their input has been checked."""

import importlib
import pkgutil
import sys

import typer

from megarl import __version__
from megarl.errors import InputError, RunError
from megarl.monitor.console import say

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _name in (m.name for m in pkgutil.iter_modules(__path__)):  # a command has its file's name
    _module = importlib.import_module(f"megarl.cli.{_name}")
    if hasattr(_module, _name):
        app.command(_name, **getattr(_module, "OPTIONS", {}))(getattr(_module, _name))


def _version(asked: bool) -> None:
    if asked:
        say(f"megarl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_version, help="Show the version."),
) -> None:
    """Reinforcement learning for language models, on Megatron-core and vLLM."""


def main() -> None:
    try:
        app(prog_name="megarl")
    except (InputError, RunError) as error:
        say(f"error: {error}", sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
