"""`megarl launchers`: writes the scripts that start a run on several nodes."""

import os
from pathlib import Path
from typing import Annotated

import typer

from megarl.errors import InputError
from megarl.monitor.console import say


def launchers(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that all nodes share.")],
    force: Annotated[bool, typer.Option("--force", help="Replace files that differ.")] = False,
) -> None:
    """Write the scripts for several nodes: one for torchrun, and two for SLURM."""
    folder = Path(os.path.expanduser(folder))
    files = {folder / script.name: script.read_bytes() for script in _bundled_scripts()}
    try:
        differing = [path for path in files if path.exists() and path.read_bytes() != files[path]]
        if differing and not force:
            raise InputError(
                f"{folder} has other versions of {', '.join(path.name for path in differing)}. "
                "Nothing was written. Name another folder, or replace them with --force."
            )
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            if path in differing or not path.exists():
                _write_new_file(path, content)
    except OSError as error:
        raise InputError(f"{folder} can't be written ({error}). Name another folder.") from None
    for path in differing:
        say(f"replaced {path}")
    say(f"{folder} has torchrun.sh, torchrun.sbatch and ray.sbatch; each begins with an example")


def _bundled_scripts() -> list[Path]:
    package = Path(__file__).parents[1]
    in_wheel = package / "launch"
    in_checkout = package.parent / "launch"
    source = in_wheel if in_wheel.is_dir() else in_checkout
    return [path for path in sorted(source.iterdir()) if path.is_file()]


def _write_new_file(path: Path, content: bytes) -> None:
    """Replaces a file without writing into it, as a running job's shell may still be reading it."""
    path.unlink(missing_ok=True)
    path.touch(0o777 if content.startswith(b"#!") else 0o666)
    path.write_bytes(content)
