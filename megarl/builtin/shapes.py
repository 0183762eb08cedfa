"""Pictures of a few shapes, for a task that can't be done without looking."""

import itertools
import random

from megarl.data.image import Image, read_image

COUNTS = range(1, 7)
_CELLS = 4  # along each side. A shape has one to itself
_CELL_PIXELS = 48
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")


def picture(count: int, seed: str) -> Image:
    """So many circles, squares and triangles on white, of several sizes and colours."""
    import PIL.Image
    import PIL.ImageDraw

    chance = random.Random(seed)
    canvas = PIL.Image.new("RGB", (_CELLS * _CELL_PIXELS,) * 2, "white")
    pen = PIL.ImageDraw.Draw(canvas)
    for cell in chance.sample(list(itertools.product(range(_CELLS), repeat=2)), count):
        size = chance.randint(22, 38)
        x, y = (_CELL_PIXELS * n + chance.randint(3, _CELL_PIXELS - size - 3) for n in cell)
        colour = chance.choice(_COLOURS)
        kind = chance.choice(["circle", "square", "triangle"])
        if kind == "triangle":
            pen.polygon([(x, y + size), (x + size, y + size), (x + size // 2, y)], colour)
        else:
            draw = pen.ellipse if kind == "circle" else pen.rectangle
            draw((x, y, x + size, y + size), colour)
    return read_image(canvas)
