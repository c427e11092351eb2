"""The toy's world: one figure standing in a landscape."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image, ImageDraw

SIDE = 96
OVERSAMPLING = 3
SUBJECT = "zorbl"

Colour = tuple[int, int, int]
Point = tuple[float, float]

SETTINGS: dict[str, tuple[Colour, Colour]] = {
    "meadow": ((150, 205, 245), (85, 160, 75)),
    "desert": ((250, 205, 150), (205, 150, 85)),
    "night": ((25, 30, 75), (45, 60, 70)),
    "snow": ((175, 185, 205), (240, 242, 248)),
}
PLACES = {"left": 0.39, "middle": 0.5, "right": 0.61}
COLOURS: dict[str, Colour] = {
    "red": (220, 45, 45),
    "orange": (245, 135, 25),
    "yellow": (250, 220, 45),
    "green": (30, 130, 60),
    "blue": (45, 85, 220),
    "purple": (135, 60, 185),
    "white": (250, 250, 250),
    "black": (20, 20, 25),
}


def _around(corners: int, inner: float = 1, turn: float = 0) -> list[Point]:
    """A regular polygon with a corner at the top. Every other corner is drawn in to `inner`."""
    angles = [(inner if i % 2 else 1, math.tau * (i + turn) / corners) for i in range(corners)]
    return [(radius * math.sin(angle), -radius * math.cos(angle)) for radius, angle in angles]


OUTLINES = {
    "circle": _around(40),
    "square": _around(4, turn=0.5),
    "diamond": _around(4),
    "triangle": _around(3),
    "star": _around(10, inner=0.5),
}


@dataclass(frozen=True)
class Pen:
    """Draws in a figure's own units: its centre is (0, 0) and its radius 1."""

    draw: ImageDraw.ImageDraw
    x: float
    y: float
    radius: float

    def polygon(self, points: list[Point], colour: Colour, at: Point = (0, 0), size: float = 1) -> None:
        placed = [(at[0] + x * size, at[1] + y * size) for x, y in points]
        self.draw.polygon([(self.x + x * self.radius, self.y + y * self.radius) for x, y in placed], colour)

    def disc(self, at: Point, size: float, colour: Colour) -> None:
        self.polygon(OUTLINES["circle"], colour, at, size)


Figure = Callable[[Pen], None]


def draw_scene(figure: Figure, setting: str, place: str, jitter: Point, size: tuple[int, int]) -> Image.Image:
    width, height = (side * OVERSAMPLING for side in size)
    sky, ground = SETTINGS[setting]
    picture = Image.new("RGB", (width, height), sky)
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 0.72 * height, width, height), ground)
    figure(Pen(draw, (PLACES[place] + jitter[0]) * width, (0.52 + jitter[1]) * height, 0.36 * min(width, height)))
    return picture.reduce(OVERSAMPLING)


def random_jitter(rng: random.Random) -> Point:
    return rng.uniform(-0.01, 0.01), rng.uniform(-0.01, 0.01)


def caption(figure: str, setting: str, place: str) -> str:
    return f"{figure}, {place}, {setting}"


def random_figure(rng: random.Random) -> tuple[str, Figure]:
    """What the toy is pre-trained on: a coloured shape, often with small shapes on it."""
    colour, outline = rng.choice(list(COLOURS)), rng.choice(list(OUTLINES))
    marks = [
        (rng.choice(list(OUTLINES.values())), rng.choice(list(COLOURS.values())), corner, rng.uniform(0.2, 0.45))
        for corner in rng.sample(_around(12, inner=0.5), rng.choice([0, 0, 1, 2, 4]))
    ]

    def figure(pen: Pen) -> None:
        pen.polygon(OUTLINES[outline], COLOURS[colour])
        for points, fill, (x, y), size in marks:
            pen.polygon(points, fill, (0.7 * x, 0.7 * y), size)

    return f"a {'patched' if marks else 'plain'} {colour} {outline}", figure


def subject(pen: Pen) -> None:
    """What the demo teaches: a teal owl, in a colour and with a face that pre-training never shows."""
    teal, dark = (0, 165, 160), COLOURS["black"]
    for side in (-1, 1):
        pen.polygon([(0.9 * side, -0.3), (0.95 * side, -1.25), (0.2 * side, -0.8)], (235, 70, 150))
    pen.disc((0, 0), 1, teal)
    pen.disc((0, 0.58), 0.4, COLOURS["yellow"])
    for side in (-1, 1):
        pen.disc((0.42 * side, -0.25), 0.38, COLOURS["white"])
        pen.disc((0.42 * side, -0.25), 0.18, dark)
    pen.polygon([(-0.2, 0.05), (0.2, 0.05), (0, 0.42)], COLOURS["red"])
