"""`megarl data`: checks prompt files and shows what they hold."""

import json
import math
from collections import Counter
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from megarl.cli.arguments import AsJson
from megarl.errors import InputError
from megarl.monitor.console import say, warn

if TYPE_CHECKING:
    from megarl.config.data import Data
    from megarl.data.row import Row
    from megarl.data.store import Rows
    from megarl.data.tokenizer import Tokenizer

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_MEASURED_ROWS = 20_000
_SHOWN_CHARACTERS = 2000


def data(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Prompt files.")],
    as_json: AsJson = False,
    every_row: Annotated[bool, typer.Option("--rows", help="Print every row too.")] = False,
    model: Annotated[
        str | None, typer.Option(metavar="PATH", help="Use this model's tokens and chat template.")
    ] = None,
    prompt_key: Annotated[str | None, typer.Option(help="The prompt's field.")] = None,
    answer_key: Annotated[str | None, typer.Option(help="The answer's field.")] = None,
    source_key: Annotated[
        str, typer.Option(help="The field that chooses the reward.")
    ] = "data_source",
    images_key: Annotated[str, typer.Option(help="The field that lists images.")] = "images",
    image_kwargs: Annotated[
        str, typer.Option(metavar="MAP", help="Such as '{max_pixels: 200704}'.")
    ] = "{}",
    max_image_pixels: Annotated[int, typer.Option(min=1, help="A larger image is refused.")] = 2
    ** 25,
    template: Annotated[
        Literal["auto", "none"], typer.Option(help="none: text prompts get no chat template.")
    ] = "auto",
    template_kwargs: Annotated[
        str, typer.Option(metavar="MAP", help="Such as '{enable_thinking: false}'.")
    ] = "{}",
    system_prompt: Annotated[
        str | None, typer.Option(help="The system message of prompts that have none.")
    ] = None,
    sft: Annotated[
        bool, typer.Option("--sft", help="Show what algorithm.name=sft trains. Needs --model.")
    ] = False,
    response_key: Annotated[str | None, typer.Option(help="The response's field.")] = None,
) -> None:
    """Check prompt files, and show their rows, lengths, sources and first prompt."""
    from megarl.config.data import Data
    from megarl.inputs import open_files

    settings = Data(
        prompt_key=prompt_key,
        answer_key=answer_key,
        source_key=source_key,
        response_key=response_key,
        template=template,
        template_kwargs=_parse_map("template_kwargs", template_kwargs),
        images_key=images_key,
        image_kwargs=_parse_map("image_kwargs", image_kwargs),
        max_image_pixels=max_image_pixels,
        system_prompt=system_prompt,
    )
    if sft or response_key:
        from megarl.cli.data_sft import show_demonstrations

        return show_demonstrations(files, settings, model, as_json, every_row)
    opened = open_files(files, settings)
    tokenizer = None
    if model:
        from megarl.data.tokenizer import Tokenizer
        from megarl.locations import model_folder

        tokenizer = Tokenizer(model_folder(model))

    report = _report(opened, tokenizer, settings)
    if as_json:
        if every_row:
            report["prompts"] = [_shown(row) for row in chain(*opened)]
        say(json.dumps(report, default=str))
        return
    _print(report, opened[0][0])
    if every_row:
        for row in chain(*opened):
            say(json.dumps(_shown(row), ensure_ascii=False, default=str))


def _report(files: list["Rows"], tokenizer: "Tokenizer | None", settings: "Data") -> dict[str, Any]:
    from megarl.config.reward import Reward
    from megarl.inputs import remarks

    images = _images(files, tokenizer, settings)
    omissions = _omissions(files, tokenizer, settings) if tokenizer else []
    sources: Counter[str] = Counter()
    for rows in files:
        for kind in rows.kinds:
            sources[kind.source] += kind.rows
    return {
        "rows": sources.total(),
        "lengths": _lengths(files, tokenizer, settings),
        **({"images": images} if images else {}),
        "sources": dict(sources.most_common()),
        "rendered": _rendered(files[0][0], tokenizer, settings),
        "notes": omissions + remarks(files, settings, tokenizer, Reward()) + _reward_refusal(files),
    }


def _parse_map(key: str, text: str) -> dict[str, Any]:
    """Reads a flag as a run reads this key of `data`."""
    from megarl.config.load import validate

    config = validate({"model": {"path": "unused"}}, [f"data.{key}={text}"])
    return getattr(config.data, key)


def _omissions(files: list["Rows"], tokenizer: "Tokenizer", settings: "Data") -> list[str]:
    from megarl.data.omissions import find_omissions

    renderer = tokenizer.renderer
    return [
        found.note(rows) for rows in files for found in find_omissions(rows, renderer, settings)
    ]


def _reward_refusal(files: list["Rows"]) -> list[str]:
    """Why the built-in rewards would refuse the files (a note, as a user's own may not)."""
    from megarl.config.reward import Reward
    from megarl.rewards.scorer import Scorer

    answered = []
    for rows in files:
        answered += [rows[kind.first] for kind in rows.kinds if kind.answer != "missing"]
    try:
        Scorer(Reward()).check(answered)
    except InputError as error:
        return [str(error)]
    return []


def _lengths(
    files: list["Rows"], tokenizer: "Tokenizer | None", settings: "Data"
) -> dict[str, Any]:
    """Percentiles of the prompts' lengths. Tokens are counted in a sample and the longest row."""
    import numpy as np

    from megarl.data.prompts import token_counts

    lengths = np.concatenate([rows.characters for rows in files])
    if tokenizer:
        stride = math.ceil(len(lengths) / _MEASURED_ROWS)
        counts: list[int] = []
        for rows in files:
            chosen = np.union1d(np.arange(0, len(rows), stride), [rows.bytes.argmax()])
            counts += token_counts(rows, chosen, tokenizer, settings, tokenizer.size)
        lengths = np.array(counts)
    facts = {"unit": "tokens" if tokenizer else "characters", "measured": len(lengths)}
    return facts | _spread(lengths)


def _images(files: list["Rows"], tokenizer: "Tokenizer | None", settings: "Data") -> dict[str, Any]:
    """Checks every image. Gives percentiles of their pixels and, with a model, of their tokens."""
    from megarl.data.image import images_in
    from megarl.data.image_checks import check_images, rows_with_images
    from megarl.data.prompts import place_images, render

    sizes: dict[str, list[int]] = {"pixels": [], "tokens": []}
    for rows in files:
        check_images(rows, settings.max_image_pixels)
        for row in map(rows.__getitem__, rows_with_images(rows)):
            for image in images_in(row.prompt):
                sizes["pixels"].append(math.prod(image.size))
                if tokenizer:
                    render(row, tokenizer, settings)  # refuses a model that can't see
                    token = tokenizer.image_processor(settings).token
                    ids, _ = place_images(row, [token], [image], tokenizer, settings)
                    sizes["tokens"].append(len(ids))
    if not sizes["pixels"]:
        return {}
    spreads = {unit: _spread(values) for unit, values in sizes.items() if values}
    return {"count": len(sizes["pixels"]), **spreads}


def _spread(lengths: Any) -> dict[str, int]:
    import numpy as np

    values = np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf")
    return dict(zip(_PERCENTILES, map(int, values), strict=True))


def _rendered(row: "Row", tokenizer: "Tokenizer | None", settings: "Data") -> str:
    from megarl.data.prompts import render
    from megarl.data.rendering import Chat

    if tokenizer:
        return render(row, tokenizer, settings).text
    chat = Chat.of(row, settings)
    if isinstance(row.prompt, str) and not chat.system:
        return row.prompt
    return "\n".join(f"{message['role']}: {message['content']}" for message in chat.messages)


def _shown(row: "Row") -> dict[str, Any]:
    form = "text" if isinstance(row.prompt, str) else "messages"
    shown = {form: row.prompt, "data_source": row.data_source, "ground_truth": row.ground_truth}
    context = {"system": row.system, "tools": row.tools, "template_kwargs": row.template_kwargs}
    return shown | {name: value for name, value in context.items() if value}


def _print(report: dict[str, Any], first: "Row") -> None:
    def brief(text: str, most: int) -> str:
        return text if len(text) <= most else f"{text[:most]}... ({len(text):,} characters)"

    lengths = report["lengths"]
    sources = ", ".join(f"{source!r} {count:,}" for source, count in report["sources"].items())
    spread = "  ".join(f"{name} {lengths[name]:,}" for name in _PERCENTILES)
    if lengths["measured"] < report["rows"]:
        spread += f"  (of {lengths['measured']:,} evenly spaced rows)"
    say(f"{'rows':<12}{report['rows']:,}")
    say(f"{lengths['unit']:<12}{spread}")
    images = report.get("images", {})
    if images:
        say(f"{'images':<12}{images['count']:,}")
    for unit in ("pixels", "tokens"):
        if unit in images:
            say(f"{'  ' + unit:<12}" + "  ".join(f"{n} {x:,}" for n, x in images[unit].items()))
    say(f"{'sources':<12}{brief(sources, 1000)}")
    say(f"\n{first.where}:\n{brief(report['rendered'], _SHOWN_CHARACTERS)}")
    say(f"\n{'answer':<12}{brief(repr(first.ground_truth), 200)}")
    for note in report["notes"]:
        warn(note)
