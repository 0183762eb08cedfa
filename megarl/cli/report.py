"""`megarl report`: where a run's time went, or why two runs differ."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from megarl.cli.arguments import AsJson
from megarl.errors import InputError
from megarl.monitor.console import say, warn


def report(
    run_dir: Annotated[Path, typer.Argument(help="A run's directory. The run may still be going.")],
    other_dir: Annotated[Path | None, typer.Argument(help="A second run, to compare.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The page. Default: report.html or comparison.html in the last run's directory.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show where a run's time went and what to change, or why two runs differ."""
    from megarl.monitor.journal import digest
    from megarl.report.compare import compare
    from megarl.report.page import page
    from megarl.report.reading import read_run
    from megarl.report.summary import Findings, comparison_text

    runs = [read_run(Path(os.path.expanduser(path))) for path in (run_dir, other_dir) if path]
    for run in runs:
        if digest(run.config) != run.launch.settings:
            warn(f"no step has ended under {run.path / 'config.yaml'}, so the advice may be wrong")
    reports = [Findings.of(run) for run in runs]
    comparison = compare(*runs) if other_dir else None
    default = runs[-1].path / ("comparison.html" if comparison else "report.html")
    target = Path(os.path.expanduser(output or default))
    _write_page(target, page(reports, comparison))

    if as_json:
        result = {
            "runs": [findings.as_json() for findings in reports],
            "page": str(target),
            "comparison": asdict(comparison) if comparison else None,
        }
        say(json.dumps(result))
        return
    texts = [findings.as_text() for findings in reports]
    if comparison:
        texts = [f"A is {texts[0]}", f"B is {texts[1]}", comparison_text(comparison)]
    say("\n\n".join([*texts, f"The page is {target}"]))


def _write_page(target: Path, html: str) -> None:
    try:
        if target.suffix.lower() not in (".html", ".htm") and target.is_file():
            raise InputError(f"The page would replace {target}. Give -o a name that ends in .html.")
        target.write_text(html, "utf-8")
    except OSError as error:
        raise InputError(f"{target} can't be written: {error.strerror}. Use -o FILE.") from None
