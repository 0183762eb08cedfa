"""An image as its file's bytes, and messages that hold images.

A message lists its images under "images", and its text has one `<image>` for each. Elsewhere
`<image>` is ordinary text.
"""

import base64
import hashlib
import io
import os
import re
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard
from urllib.parse import unquote

from megarl.data.values import Malformed, is_empty
from megarl.errors import InputError

if TYPE_CHECKING:  # reward workers import this file, and most never open an image
    import PIL.Image

MARK = "<image>"
IMAGES = "images"
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_SOURCES = ("bytes", "image", "image_url", "url", "path")  # in an object, the first that is set
_SIZING = ("max_pixels", "min_pixels", "resized_height", "resized_width")  # verl's, beside a source
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")  # those of Pillow's that a PNG holds
_DATA_URL = re.compile(r"data:[^,]*;base64,")
_ORIENTATION = 0x0112  # EXIF's tag. From 5 on, its values swap width and height
_UPRIGHT = {  # Pillow's transposition for each orientation
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_ENCODED_STARTS = ("data:", "iVBORw0KGgo", "/9j/", "UklGR", "R0lGOD")  # a URL, or a file in base64
_LONGEST_PATH = 4096
_FORMS = "Give its file's bytes, a path, or a base64 data: URL."

Message = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Image:
    """A PNG, JPEG, WebP, GIF or BMP file. A row that names one by `path` gets its content later."""

    content: bytes = b""
    path: str = field(default="", compare=False)
    sizing: tuple[tuple[str, Any], ...] = field(default=(), compare=False)  # as its row asks

    def __repr__(self) -> str:
        return self.path or f"image {self.digest[:16]}"

    @cached_property
    def digest(self) -> str:
        return hashlib.blake2b(self.content, digest_size=16).hexdigest()

    @cached_property
    def size(self) -> tuple[int, int]:
        """Its width and height once it is upright. Only the header is read."""
        file, orientation = self._header()
        return (file.height, file.width) if orientation >= 5 else file.size

    @cached_property
    def url(self) -> str:
        file, _ = self._header()
        kind = "jpeg" if file.format == "MPO" else str(file.format).lower()  # as phones save them
        return f"data:image/{kind};base64,{base64.b64encode(self.content).decode()}"

    def open(self) -> "PIL.Image.Image":
        """The picture in RGB: upright, and on white where it is transparent."""
        import PIL.Image

        picture, orientation = self._header()
        try:
            if orientation > 1:  # `exif_transpose` would rewrite the other tags, and odd ones fail
                picture = picture.transpose(PIL.Image.Transpose[_UPRIGHT[orientation]])
            if picture.mode == "I;16":  # `convert` would clip it, and leave nearly all of it white
                picture = PIL.Image.frombytes("L", picture.size, picture.tobytes(), "raw", "L;16")
            if picture.has_transparency_data:
                white = PIL.Image.new("RGBA", picture.size, "white")
                picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
            return picture.convert("RGB")
        except (OSError, SyntaxError, ValueError) as error:
            raise InputError(f"{self} is damaged ({error}). Replace it.") from None

    def check(self, max_pixels: int) -> None:
        """Refuses an image that is too large, or that can't be decoded to its end."""
        width, height = self.size
        if width * height > max_pixels:
            raise InputError(
                f"{self} has {width} x {height} pixels, over data.max_image_pixels={max_pixels}. "
                "Scale it down, or raise that."
            )
        self.open()

    def check_sizing(self, image_kwargs: dict[str, Any]) -> None:
        """Refuses a size of its own, since one processor sizes all of a run's images."""
        for name, value in self.sizing:
            if image_kwargs.get(name) == value:
                continue
            fix = "Resize the file, and remove that field."
            if name.endswith("_pixels"):
                fix = f"Remove that field, or set data.image_kwargs.{name}={value} for all images."
            raise InputError(f"{self} has its own {name}={value}, which megarl can't apply. {fix}")

    def loaded(self, folder: Path) -> "Image":
        """The image with its content."""
        if self.content:
            return self
        try:
            return replace(self, content=locate(self.path, folder).read_bytes())
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(
                f"{self} can't be read: {reason}. Give a path from {folder}, or an absolute one."
            ) from None

    def __getstate__(self) -> dict[str, Any]:
        """Its URL would more than double what travels."""
        return {name: value for name, value in vars(self).items() if name != "url"}

    def _header(self) -> tuple["PIL.Image.Image", int]:
        """The file, not yet decoded, and its EXIF orientation."""
        import PIL.Image

        try:
            file = PIL.Image.open(io.BytesIO(self.content), formats=_FORMATS)
        except PIL.Image.DecompressionBombError as error:
            raise InputError(f"{self} is too large to open. {error} Scale it down.") from None
        except (OSError, SyntaxError, ValueError):
            raise InputError(f"{self} is no PNG, JPEG, WebP, GIF or BMP. Replace it.") from None
        return file, _orientation(file)


def _orientation(file: "PIL.Image.Image") -> int:
    """The EXIF orientation. As in a viewer, damaged tags leave a picture as it is."""
    import PIL.Image

    try:
        # A PNG's own method would decode it.
        orientation: Any = PIL.Image.Image.getexif(file).get(_ORIENTATION)
    except (OSError, SyntaxError, ValueError, struct.error):
        return 1
    return int(orientation) if orientation in _UPRIGHT else 1


def locate(path: str, folder: Path) -> Path:
    """A relative path starts from `folder` or, if nothing is there, from the working directory."""
    given = Path(os.path.expanduser(path))
    return folder / given if os.path.exists(folder / given) else given


def image_message(role: str, text: str, images: list[Image]) -> Message:
    """A message with images before its text, in which a mark would be one too many."""
    if not images:
        return {"role": role, "content": text}
    return {"role": role, "content": MARK * len(images) + unmarked(text), IMAGES: images}


def holding(message: Message, images: list[Image]) -> Message:
    """A row's message with the images for its marks."""
    if message.get("role") == "assistant":
        raise Malformed(" has an image in the assistant's message. Move it to the user's.")
    return message | {IMAGES: images}


def unmarked(text: str) -> str:
    return text.replace(MARK, "[image]")


def is_picture(value: Any) -> bool:
    """Whether this is one of Pillow's images."""
    return hasattr(value, "getbands") and hasattr(value, "save")


def read_image(value: Any) -> Image:
    """An image from any of the forms in which verl, TRL, `datasets` and OpenAI write one."""
    if isinstance(value, Image):
        return value
    if isinstance(value, dict) and has_source(value):
        return _from_object(value)
    if is_picture(value):
        return _from_picture(value)
    if isinstance(value, bytes) and value:
        return Image(value)
    if isinstance(value, str | os.PathLike) and value:
        return _from_text(str(value))
    shown = " ".join(repr(value).split())
    raise Malformed(f" has an image that is {shown:.40}. {_FORMS}")


def is_image_part(part: Any) -> TypeGuard[dict[str, Any]]:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url", "input_image")


def has_source(part: dict[str, Any]) -> bool:
    """Whether an object holds or names an image. A bare part only marks a place for one."""
    return any(not is_empty(part.get(name)) for name in _SOURCES)


def _from_object(fields: dict[str, Any]) -> Image:
    given = {name: value for name, value in fields.items() if not is_empty(value)}
    image = read_image(next(given[name] for name in _SOURCES if name in given))
    sizing = tuple((name, given[name]) for name in _SIZING if name in given)
    return replace(image, sizing=image.sizing + sizing)


def _from_picture(picture: "PIL.Image.Image") -> Image:
    """One of Pillow's images as a PNG, with the orientation of the file that it came from."""
    import PIL.Image

    if picture.mode in ("I", "F"):
        raise Malformed(
            f" has an image in Pillow's mode {picture.mode}, whose values have no fixed range. "
            "Scale them to 0-255, and convert it to mode L."
        )
    file = io.BytesIO()
    exif = PIL.Image.Exif()
    try:
        picture.load()  # which turns a TIFF upright
        orientation = _orientation(picture)
        if orientation > 1:
            exif[_ORIENTATION] = orientation
        _in_png_mode(picture).save(file, "PNG", exif=exif or None)
    except AssertionError:  # how Pillow fails once `with Image.open(...)` has ended
        raise Malformed(" has an image whose file is closed. Call its load() first.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise Malformed(f" has an image that Pillow can't read ({error}). Replace it.") from None
    return Image(file.getvalue())


def _in_png_mode(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    import numpy as np
    import PIL.Image

    if picture.mode in _PNG_MODES:
        return picture
    if picture.mode.startswith("I;16"):  # in another byte order
        return PIL.Image.fromarray(np.asarray(picture).astype(np.uint16))
    if picture.mode == "La":  # Pillow converts it to nothing else
        return picture.convert("LA")
    return picture.convert("RGBA" if picture.has_transparency_data else "RGB")


def _from_text(text: str) -> Image:
    if text.startswith(("http://", "https://")):
        raise Malformed(f" has the image {text:.80}, and megarl downloads none. {_FORMS}")
    if text.startswith("file://"):
        return Image(path=unquote(text.removeprefix("file://")))
    if not text.startswith(_ENCODED_STARTS) and len(text) < _LONGEST_PATH:
        return Image(path=text)
    try:
        content = base64.b64decode("".join(_DATA_URL.sub("", text, 1).split()), validate=True)
    except ValueError:
        raise Malformed(f" has an image that is no base64 ({text:.40}). {_FORMS}") from None
    return read_image(content)


def images_in(prompt: str | Iterable[Message]) -> list[Image]:
    """A prompt's images, in order."""
    if isinstance(prompt, str):
        return []
    return [image for message in prompt for image in message.get(IMAGES, ())]


def as_parts(message: Message, image_part: Callable[[Image], Message]) -> Message:
    """The message with a list of parts as its content."""
    images = message.get(IMAGES, [])
    first, *rest = message["content"].split(MARK) if images else [message["content"]]
    parts = [{"type": "text", "text": first}] if first or not images else []
    for image, text in zip(images, rest, strict=False):
        parts.append(image_part(image))
        if text:
            parts.append({"type": "text", "text": text})
    others = {name: value for name, value in message.items() if name != IMAGES}
    return others | {"content": parts}


def for_users(messages: Iterable[Message]) -> list[Message]:
    """Messages as plain JSON. Those with images have OpenAI's parts."""

    def part(image: Image) -> Message:
        return {"type": "image_url", "image_url": {"url": image.url}}

    return [as_parts(message, part) if IMAGES in message else message for message in messages]


def without_images(messages: Iterable[Message]) -> list[Message]:
    """Messages for what can't see: each image is the word `[image]`."""
    written = []
    for message in messages:
        if IMAGES in message:
            message = message | {"content": unmarked(message["content"])}
            del message[IMAGES]
        written.append(message)
    return written
