"""Labels in any script.

Pillow falls back to no other font, and on Windows it neither joins Arabic nor orders Devanagari. Typst does all that
with the system's own fonts, and breaks lines. The texts reach it as data, never as markup.
"""

import io
import json
import re
import unicodedata
from collections.abc import Sequence

from PIL import Image

BACKGROUND, INK = "#202226", "#e8e8e8"
FONTS = ("Segoe UI", "Noto Sans", "Helvetica Neue", "Liberation Sans", "DejaVu Sans", "DejaVu Sans Mono")
"""The last comes with Typst. For a letter that all of them lack, it searches every installed font."""
MAX_LETTERS = 600

PAGES = b"""
#let job = json(bytes(sys.inputs.job))
#set page(width: job.width * 1pt, height: auto, margin: (x: 0pt, y: job.size * 0.2pt), fill: rgb(job.background))
#set text(font: job.fonts, size: job.size * 1pt, fill: rgb(job.ink), top-edge: 0.85em, bottom-edge: -0.25em)
#set par(leading: 0.2em, spacing: 0.2em)
#set align(if job.centred { center } else { start })
#let set-out(lines) = for (words, is-rtl) in lines {
  set text(dir: if is-rtl { rtl } else { ltr })
  par(words)
}
#let cut(lines, length) = lines.map(((words, is-rtl)) => {
  let letters = words.clusters()
  (if letters.len() > length { letters.slice(0, length).join() + sym.dots.h } else { words }, is-rtl)
})
#for lines in job.labels {
  page(context {
    let length = calc.max(0, ..lines.map(line => line.first().len()))
    let room = job.lines * job.size * 1.3pt
    while length > 4 and measure(set-out(cut(lines, length)), width: job.width * 1pt).height > room {
      length = calc.floor(length * 0.9)
    }
    set-out(cut(lines, length))
  })
}
"""


def letter(
    labels: Sequence[str], width: int, size: int, lines: int, centred: bool = False, ink: str = INK
) -> list[Image.Image]:
    """A picture `width` wide for each label. What needs more than `lines` lines is cut, with an ellipsis."""
    import typst  # here, so that the pack loads quickly, and even if an update has not installed this yet

    if not labels:
        return []
    job = {"width": width, "size": size, "lines": lines, "centred": centred, "ink": ink, "background": BACKGROUND}
    job |= {"fonts": FONTS, "labels": [[_line(text) for text in label.splitlines()[:lines]] for label in labels]}
    pages = typst.compile(PAGES, format="png", ppi=72, sys_inputs={"job": json.dumps(job)})
    return [Image.open(io.BytesIO(page)).convert("RGB") for page in (pages if isinstance(pages, list) else [pages])]


def _line(text: str) -> tuple[str, bool]:
    """The text, with places to break in long file names, and whether it reads from the right."""
    text = "".join(" " if unicodedata.category(each) in ("Cc", "Cs") else each for each in text[:MAX_LETTERS])
    text = re.sub(r"([_.](?=\w{3})|[A-Za-z0-9]{14}(?=[A-Za-z0-9]{4}))", "\\1\N{ZERO WIDTH SPACE}", text)
    directions = (each for each in map(unicodedata.bidirectional, text) if each in ("L", "R", "AL"))
    return text, next(directions, "L") != "L"
