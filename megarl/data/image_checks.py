"""The checks at start-up that every image of a prompt file can be used, and that none is lost."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from megarl.config.data import Data
from megarl.data.image import MARK, images_in, locate
from megarl.data.store import Rows, made_once
from megarl.errors import InputError

_WORTH_A_WORD_ROWS = 2000
_THREADS = 8  # Pillow decodes without the interpreter's lock


def rows_with_images(rows: Rows) -> NDArray[np.int64]:
    return np.flatnonzero(np.array([kind.extras.images for kind in rows.kinds])[rows.kind])


def check_images(rows: Rows, max_pixels: int) -> str:
    """Refuses a broken or oversized image. Returns a key that changes if an image's file does."""
    indices = rows_with_images(rows)
    if not len(indices):
        return ""

    def check(index: int) -> None:
        row = rows[index]
        try:
            for image in images_in(row.prompt):
                image.check(max_pixels)
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None

    def check_all(_: object) -> None:
        if len(indices) > _WORTH_A_WORD_ROWS:
            print(f"checking the images of {len(indices):,} rows, once", file=sys.stderr)
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(check, indices))

    stamps = [_stamp(locate(path, rows.home)) for path in rows.image_paths]
    return made_once("images", (rows.key, stamps, max_pixels), check_all).name


def absent_images(files: list[Rows], data: Data) -> list[str]:
    """A note if rows seem to lack their images. No refusal: a prompt on SVG may have a mark."""
    kinds = [(rows, kind) for rows in files for kind in rows.kinds]
    marked = [(rows, kind) for rows, kind in kinds if kind.extras.bare_marks]
    if marked:
        count = sum(kind.rows for _, kind in marked)
        rows, kind = marked[0]
        return [
            f'{count} prompt(s) have {MARK} and no image in "{data.images_key}", the first at '
            f"{rows[kind.first].where}. It stays text. If it stands for an image, add that, or "
            "name its field with data.images_key"
        ]
    has_images = any(kind.extras.images for _, kind in kinds)
    if files and not has_images and data.images_key != Data().images_key:
        names = ", ".join(rows.name for rows in files)
        return [f'no row of {names} has an image in "{data.images_key}". Check data.images_key']
    return []


def _stamp(path: os.PathLike[str]) -> tuple[int, int] | None:
    if not os.path.exists(path):
        return None
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns
