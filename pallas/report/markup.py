"""HTML for any report. Every name and piece of source text goes through `escape`."""

import html
import importlib.resources
import re
from collections.abc import Iterable


def escape(thing: object) -> str:
  return html.escape(str(thing))


def prose(sentence: str) -> str:
  return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(sentence))


def tag(name: str, content: str | Iterable[str], classes: str = "") -> str:
  """`content` is markup already."""
  attribute = f' class="{classes}"' if classes else ""
  return f"<{name}{attribute}>{''.join(content)}</{name}>"


def fragment(parts: Iterable[str], more_style: str = "") -> str:
  """A page's content. Its styles reach nothing outside it, so that a notebook can hold it."""
  style = importlib.resources.files(__package__).joinpath("page.css").read_text()
  return tag("style", style + more_style) + tag("div", tag("div", parts, "page"), "smalti")


def document(title: str, body: str) -> str:
  """A page that loads nothing and has no scripts. `body` is a `fragment`."""
  return (
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    f"<title>Smalti: {escape(title)}</title>"
    "<style>:root { color-scheme: light dark } body { margin: 0 }</style></head>"
    f"<body>{body}</body></html>\n"
  )
