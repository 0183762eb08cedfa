"""From an image to its tokens in a sequence, and to the pixels that the model's tower reads.

Images travel as their files. Pixels are many times larger, so only an engine and a first pipeline
stage make them, and keep the latest for the rest of a group and for the next pass.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from megarl.data.image import Image
from megarl.errors import InputError, did_you_mean
from megarl.models.spec import read_json
from megarl.models.towers import QwenTower, Tower

Pixels = dict[str, NDArray[Any]]  # under transformers' names, with no dimension for a batch
Encode = Callable[[str], list[int]]
_CACHE_BYTES = 1 << 30
_latest: dict[tuple["ImageProcessor", str], Pixels] = {}  # the least recently used first


@dataclass(frozen=True, eq=False)
class Placed:
    """An image in a token sequence. Only this says which tokens it fills: their ids never do."""

    image: Image
    digest: str  # the image's, which stays when its content is left behind
    processor: "ImageProcessor"
    places: NDArray[np.int32]  # the token for each of the tower's outputs
    width: int = 0  # in tokens, if they have positions by row and column

    @property
    def key(self) -> tuple[str, int]:
        return self.digest, int(self.places[0])

    def shifted(self, tokens: int) -> "Placed":
        return replace(self, places=self.places + tokens)

    def without_content(self) -> "Placed":
        """For a rank that needs only its positions."""
        return replace(self, image=Image())

    def pixels(self) -> Pixels:
        """The tower's input. Don't change the arrays."""
        key = (self.processor, self.digest)
        pixels = _latest.pop(key, None) or self.processor.pixels(self.image)
        _latest[key] = pixels
        kept = sum(each["pixel_values"].nbytes for each in _latest.values())
        while kept > _CACHE_BYTES:
            kept -= _latest.pop(next(iter(_latest)))["pixel_values"].nbytes
        return pixels


@dataclass(frozen=True)
class ImageProcessor:
    """One of transformers' image processors, as plain data that travels with an image."""

    class_name: str
    settings: str  # JSON
    token: int  # the id that a chat template writes for an image
    is_tiled: ClassVar[bool]

    def place(
        self, ids: Sequence[int], images: Sequence[Image], encode: Encode
    ) -> tuple[list[int], tuple[Placed, ...]]:
        """Widens the one token that stands for each image in `ids` to all of that image's."""
        marks = [place for place, token in enumerate(ids) if token == self.token]
        if len(marks) != len(images):
            raise InputError(
                f"it has {len(images)} image(s), and with the chat template its text has "
                f"{len(marks)} of the model's image tokens. Remove any such token from the text, "
                "and keep images in messages that the template shows them in, such as the user's."
            )
        widened: list[int] = []
        placed = []
        start = 0
        for mark, image in zip(marks, images, strict=True):
            widened += ids[start:mark]
            own, width = self._tokens(image, encode)
            places = np.flatnonzero(np.array(own) == self.token).astype(np.int32)
            placed.append(Placed(image, image.digest, self, places + len(widened), width))
            widened += own
            start = mark + 1
        return [*widened, *ids[start:]], tuple(placed)

    def pixels(self, image: Image) -> Pixels:
        raise NotImplementedError

    def _tokens(self, image: Image, encode: Encode) -> tuple[list[int], int]:
        """An image's ids, and its `Placed.width`, from its size alone."""
        raise NotImplementedError

    @property
    def _inner(self) -> Any:
        return _built(self.class_name, self.settings)


@dataclass(frozen=True)
class _Patches(ImageProcessor):
    """Qwen's: an image keeps its shape, and each token covers a square of patches."""

    is_tiled = False

    def pixels(self, image: Image) -> Pixels:
        return dict(self._inner([image.open()], return_tensors="np"))

    def _tokens(self, image: Image, encode: Encode) -> tuple[list[int], int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        inner = self._inner
        side = inner.patch_size * inner.merge_size
        width, height = image.size
        limits = (inner.size["shortest_edge"], inner.size["longest_edge"])
        try:
            height, width = smart_resize(height, width, side, *limits)
        except ValueError as error:
            raise InputError(f"{image} is too narrow ({error}). Crop or pad it.") from None
        return [self.token] * (height * width // side**2), width // side


@dataclass(frozen=True)
class _Tiles(ImageProcessor):
    """SmolVLM's: square tiles, each behind a tag, and then the whole image as one more."""

    tile_tokens: int
    is_tiled = True

    def pixels(self, image: Image) -> Pixels:
        return {"pixel_values": self._inner([image.open()], return_tensors="np").pixel_values[0]}

    def _tokens(self, image: Image, encode: Encode) -> tuple[list[int], int]:
        width, height = image.size
        _, rows, columns = self._inner.get_number_of_image_patches(height, width, {})
        border = "<fake_token_around_image>"
        tile = "<image>" * self.tile_tokens
        text = ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                text += f"{border}<row_{row}_col_{column}>{tile}"
            text += "\n" if row < rows else "\n\n"
        return encode(f"{text}{border}<global-img>{tile}{border}"), 0


@cache
def _built(class_name: str, settings: str) -> Any:
    return _processor_class(class_name)(**json.loads(settings))


def _processor_class(class_name: str) -> Any:
    """From its own module, since transformers 5.17 exports some only if torchvision is there."""
    package, name = class_name.split(".")
    module = import_module(f"transformers.models.{package}.image_processing_pil_{package}")
    return getattr(module, name)


def image_processor(folder: Path, tower: Tower, changes: dict[str, Any]) -> ImageProcessor:
    """The processor in a model's folder, with the `changes` of `data.image_kwargs`."""
    settings = _saved_settings(folder)
    if "size" in changes:  # these older names would win over it
        settings = {name: x for name, x in settings.items() if not name.endswith("_pixels")}
    fixed = tower.processor_settings | {"do_resize": True}
    _check_changes(tower, changes, fixed)
    text = json.dumps(settings | changes | fixed, sort_keys=True)
    try:
        inner = _built(tower.processor, text)
        if isinstance(tower, QwenTower):
            if not 0 < inner.size["shortest_edge"] <= inner.size["longest_edge"]:
                raise ValueError(f"max_pixels is below min_pixels, {inner.size['shortest_edge']}")
            return _Patches(tower.processor, text, tower.image_token)
        tile = inner.max_image_size["longest_edge"]
        if inner.size["longest_edge"] % tile:  # or transformers miscounts the tiles
            raise ValueError(f"size.longest_edge is no multiple of a tile's {tile} pixels")
        return _Tiles(tower.processor, text, tower.image_token, tower.tile_tokens)
    except (TypeError, ValueError, KeyError) as error:
        raise InputError(
            f"the model's image processor can't work: {error}. Correct data.image_kwargs."
        ) from None


def _saved_settings(folder: Path) -> dict[str, Any]:
    joint = folder / "processor_config.json"
    settings = read_json(joint).get("image_processor") if joint.is_file() else None
    return settings or read_json(folder / "preprocessor_config.json")


def _check_changes(tower: Tower, changes: dict[str, Any], fixed: dict[str, Any]) -> None:
    known = list(_processor_class(tower.processor).valid_kwargs.__annotations__)
    for name in changes:
        if name in fixed:
            raise InputError(f"data.image_kwargs.{name} follows from the model. Remove it.")
        if name not in known:
            raise InputError(
                f"data.image_kwargs.{name} is unknown to this model's image processor."
                + did_you_mean(name, known)
            )


def joined_pixels(images: Sequence[Placed]) -> Pixels:
    """The tower's input for several images."""
    each = [image.pixels() for image in images]
    return {name: np.concatenate([pixels[name] for pixels in each]) for name in each[0]}
