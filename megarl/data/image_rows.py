"""The images of a prompt file's rows: placing a column's in the text, and reading their files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from megarl.data.image import IMAGES, MARK, Image, holding, images_in, is_image_part, read_image
from megarl.data.row import Messages, Row
from megarl.data.values import Malformed, decoded, is_empty
from megarl.errors import InputError


def with_images(row: Row, value: Any, field: str) -> Row:
    """The row with a column's images at its `<image>` marks, or else before the user's words."""
    if is_empty(value):
        return row
    listed = decoded(value)
    images = [read_image(each) for each in (listed if isinstance(listed, list) else [listed])]
    messages = row.prompt
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if images_in(messages):
        raise Malformed(f' has images in "{field}" and in its messages. Keep them in one place.')
    marks = sum(message["content"].count(MARK) for message in messages)
    if not marks:
        messages = _with_marks(messages, len(images))
    elif marks != len(images):
        raise Malformed(
            f' has {len(images)} image(s) in "{field}", and {marks} {MARK} in its prompt. '
            "Write one for each image."
        )
    return replace(row, prompt=_shared_out(messages, images))


def _with_marks(messages: Messages, count: int) -> Messages:
    first = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
    marked = messages[first] | {"content": MARK * count + messages[first]["content"]}
    return [*messages[:first], marked, *messages[first + 1 :]]


def _shared_out(messages: Messages, images: list[Image]) -> Messages:
    remaining = iter(images)
    result = []
    for message in messages:
        own = [next(remaining) for _ in range(message["content"].count(MARK))]
        result.append(holding(message, own) if own else message)
    return result


def refuse_bare_parts(given: Any, row: Row) -> None:
    """Refuses a row whose messages, as `given`, have an image part that nothing has filled."""
    contents = [message.get("content") for message in decoded(given)]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    if sum(map(is_image_part, parts)) > len(images_in(row.prompt)):
        raise Malformed(
            " has a place for an image, and no image. Give the part its image, or name their "
            "field with data.images_key."
        )


def load_images(row: Row, folder: Path) -> None:
    """Reads the files that a row's images name, from `folder` on."""
    for message in () if isinstance(row.prompt, str) else row.prompt:
        if IMAGES in message:
            try:
                message[IMAGES] = [image.loaded(folder) for image in message[IMAGES]]
            except InputError as error:
                raise InputError(f"{row.where}: {error}") from None
