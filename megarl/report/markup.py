"""Builds HTML and SVG as elements, so that text can never become markup."""

from xml.etree.ElementTree import Element

from megarl.monitor.console import printable


def element(tag: str, *children: Element | str, **attributes: object) -> Element:
    """An element with its children. `css` is the class, and a keyword's underscores are hyphens."""
    node = Element(tag)
    for keyword, value in attributes.items():
        name = "class" if keyword == "css" else keyword.replace("_", "-")
        node.set(name, f"{value:.1f}" if isinstance(value, float) else str(value))
    for child in children:
        if not isinstance(child, str):
            node.append(child)
        elif len(node):
            node[-1].tail = (node[-1].tail or "") + printable(child)
        else:
            node.text = (node.text or "") + printable(child)
    return node
