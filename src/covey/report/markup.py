"""HTML and SVG as a tree of elements. No markup is ever pasted together, so a task's name or output stays text."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element


def tag(name: str, /, *children: Element | str | None, **attributes: str | float) -> Element:
    """`class_` stands for `class`, and `text_anchor` for `text-anchor`."""
    element = Element(
        name,
        {
            key.rstrip("_").replace("_", "-"): value if isinstance(value, str) else f"{round(value, 2):g}"
            for key, value in attributes.items()
        },
    )
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def table(headings: Sequence[str], rows: Iterable[Sequence[Element | str]]) -> Element:
    """A heading that begins with > makes a column of numbers."""
    styles = ["number" if heading.startswith(">") else "" for heading in headings]

    def line(name: str, cells: Sequence[Element | str]) -> Element:
        return tag("tr", *(tag(name, cell, class_=style) for cell, style in zip(cells, styles, strict=True)))

    heading = line("th", [heading.lstrip(">") for heading in headings])
    return tag("div", tag("table", heading, *(line("td", row) for row in rows)), class_="table")
