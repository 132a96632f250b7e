"""Which fields hold the text of records that have none of the usual ones, judged by their names and their values.

The original joins all of a record's strings. That is kept where all of them are text, as a question and its answer are.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from selftaught.language.fields import leaves


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_BODIES = _words(
    "text content contents body document doc code article story passage markdown md html txt page texto contenido"
)
_TURNS = _words(
    "question answer prompt completion response problem solution instruction input output inputs targets target query "
    "context system user assistant human reply reasoning rationale explanation q a pregunta respuesta"
)
_ALTERNATIVES = _words("chosen rejected")
_METADATA = _words(
    "id ids uid uuid guid idx index key url uri link href digest hash sha sha1 sha256 md5 checksum hexsha date time "
    "timestamp created updated added at year version source domain host dump segment path file filename name repo "
    "ext lang language license licence licenses author authors username category label labels tag tags topic tema "
    "subject type kind format split subset status score signals meta metadata fuente idioma"
)
_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*(?![a-z])")
_IDENTIFIER = re.compile(r"[!-~]*|[\d\s:./+TZ-]*")
"""A URL, a digest, a label, a number or a time. Prose without spaces is not ASCII."""
_REPEATS = 10
"""A short field whose values come this often on average is a label."""
_SHORT = 80


@lru_cache(4096)
def _role(name: str) -> str:
    """By its last word: `raw_content` is a body, and `content_type` is metadata."""
    words = [word.lower() for word in _WORD.findall(name)] or [""]
    last = words[-1] if words[-1] in _METADATA else words[-1].rstrip("0123456789")
    if not _TURNS.isdisjoint(words) and last in _BODIES | _TURNS:
        return "turn"
    if last in _ALTERNATIVES:
        return "alternative"
    return "body" if last in _BODIES else "metadata" if last in _METADATA else "unknown"


def _is_prose(values: list[str]) -> bool:
    is_label = len(set(values)) * _REPEATS <= len(values) and max(map(len, values)) < _SHORT
    return not is_label and 2 * sum(not _IDENTIFIER.fullmatch(value) for value in values) >= len(values)


def guess(records: Sequence[dict[str, Any]], without: Sequence[str] = (), by_name: bool = False) -> list[str]:
    """The fields to join: none if that is ambiguous, or none holds text. `by_name` trusts only the known names."""
    strings: dict[str, list[str]] = {}
    sizes: Counter[str] = Counter()
    nested = 0
    for record in records:
        for name, value in record.items():
            if name in without:
                continue
            if isinstance(value, str) and not value.startswith(('{"', '[{"', '["')):
                if value.strip():
                    strings.setdefault(name, []).append(value)
                    sizes[name] += len(value)
            elif _role(name) != "metadata":
                nested += sum(len(leaf) for _, leaf in leaves(value, name) if isinstance(leaf, str))
    roles = {name: _role(name) for name in strings}
    prose = [name for name, values in strings.items() if roles[name] != "metadata" and _is_prose(values)]
    rest = sum(sizes[name] for name in prose)
    # `code` may be a country's, so a body has to outweigh the others or be prose itself.
    bodies = [name for name in strings if roles[name] == "body" and (name in prose or sizes[name] > rest)]
    turns = [name for name in strings if roles[name] == "turn"]
    unknown = [name for name in prose if roles[name] == "unknown"]
    if "alternative" in roles.values():
        return []
    if turns or bodies:
        chosen = [name for name in strings if name in turns or name in bodies]
        if len(bodies) > 1 and not turns and len(records) < sum(len(strings[name]) for name in bodies):
            return []  # two forms of one document, such as `html` and `markdown`
        if all(sizes[name] <= sum(map(sizes.__getitem__, chosen)) for name in unknown):
            return chosen if nested <= sum(map(sizes.__getitem__, chosen)) or len(chosen) > 1 else []
    chosen = [name for name in strings if name in prose or name in turns]
    largest = max(chosen, key=sizes.__getitem__, default="")
    if by_name or nested > rest:
        return []
    if len(chosen) == len(strings) or len(chosen) < 2 or (len(unknown) == 1 and turns):
        return chosen
    # Among metadata, a second field of prose may be more of it.
    return [largest] if 5 * sizes[largest] >= 4 * rest else []
