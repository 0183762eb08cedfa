"""The command line. Commands import torch only once their input has been checked."""

import sys

import typer

from megarl import __version__
from megarl.cli.areal import areal
from megarl.cli.data import data
from megarl.cli.doctor import doctor
from megarl.cli.episodes import episodes
from megarl.cli.eval import eval
from megarl.cli.export import export
from megarl.cli.launchers import launchers
from megarl.cli.plan import plan
from megarl.cli.report import report
from megarl.cli.score import score
from megarl.cli.train import train
from megarl.cli.translate import translate
from megarl.cli.verify import verify
from megarl.cli.verl import verl
from megarl.cluster.status import report_exit
from megarl.cluster.streams import outlive_readers
from megarl.commands import set_up_process
from megarl.errors import InputError, RunError
from megarl.monitor.console import say

_TRAINING_COMMANDS = ("train", "verl", "areal")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_COMMANDS = (train, plan, report, verify, eval, episodes, export, data, score, translate, launchers)
for _command in (*_COMMANDS, doctor):
    app.command()(_command)
for _dialect in (verl, areal):  # Hydra's flags get verdicts too
    app.command(context_settings={"ignore_unknown_options": True})(_dialect)


def _version(asked: bool) -> None:
    if asked:
        say(f"megarl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: bool = typer.Option(False, "--version", callback=_version, help="Show the version."),
) -> None:
    """Reinforcement learning for language models, on Megatron-core and vLLM."""
    if context.invoked_subcommand in _TRAINING_COMMANDS:  # the others end with their reader
        outlive_readers()


def main() -> None:
    set_up_process()
    status = 1
    try:
        app(prog_name="megarl")
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else int(bool(ending.code))
        raise
    except (InputError, RunError) as error:
        status = 2 if isinstance(error, InputError) else 1
        outlive_readers()
        say(f"error: {error}", sys.stderr)
        sys.exit(status)
    finally:
        report_exit(status)
