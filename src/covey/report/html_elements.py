"""Builds HTML and SVG as a tree of elements. No markup is pasted together, so a task's name or output stays text."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element


def tag(name: str, /, *children: Element | str | None, **attributes: str | float) -> Element:
    """Return an element with these children. The keyword `class_` sets `class`, and `aria_label` sets `aria-label`."""
    element = Element(name)
    for keyword, value in attributes.items():
        attribute = keyword.rstrip("_").replace("_", "-")
        element.set(attribute, value if isinstance(value, str) else f"{round(value, 2):g}")
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def table(headings: Sequence[str], rows: Iterable[Sequence[Element | str]]) -> Element:
    """Return a table. A heading that begins with ">" marks a column of numbers, which is aligned to the right."""
    styles = ["number" if heading.startswith(">") else "" for heading in headings]

    def table_row(cell_tag: str, cells: Sequence[Element | str]) -> Element:
        return tag("tr", *(tag(cell_tag, cell, class_=style) for cell, style in zip(cells, styles, strict=True)))

    header = table_row("th", [heading.lstrip(">") for heading in headings])
    return tag("div", tag("table", header, *(table_row("td", row) for row in rows)), class_="table")
