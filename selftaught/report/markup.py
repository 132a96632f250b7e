"""Pieces of HTML. Whatever is not an `Html` already is escaped, so names and model output stay text."""

import base64
import html
from collections.abc import Iterable, Sequence

from selftaught.machine.console import printable


class Html(str):
    """Markup that is safe to put in a page."""


def joined(parts: Iterable[object]) -> Html:
    return Html("".join(part if isinstance(part, Html) else html.escape(printable(str(part))) for part in parts))


def tag(name: str, *content: object, style: str | None = None) -> Html:
    opening = name if style is None else f'{name} class="{style}"'
    return Html(f"<{opening}>{joined(content)}</{name}>\n")


def table(columns: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    head = tag("tr", *(tag("th", column) for column in columns))
    body = (tag("tr", *(tag("td", _cell(cell)) for cell in row)) for row in rows)
    return tag("div", tag("table", head, *body), style="wide")


def figure(value: float) -> str:
    whole = abs(value) < 1e15 and (float(value).is_integer() or abs(value) >= 1000)
    return f"{value:,.0f}" if whole else f"{value:.4g}"


def _cell(value: object) -> object:
    return figure(value) if isinstance(value, int | float) else "" if value is None else value


def folded(summary: str, content: Html, opened: bool = False) -> Html:
    return Html(f"<details{' open' * opened}>{tag('summary', summary)}{content}</details>\n")


def grid(pictures: Iterable[Html]) -> Html:
    return tag("div", *pictures, style="grid")


def image(content: bytes, kind: str, description: str) -> Html:
    return Html(
        f'<img alt="{joined([description])}" src="data:image/{kind};base64,{base64.b64encode(content).decode()}">'
    )
