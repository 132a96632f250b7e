"""The rules by which a run whose checkpoints name no layout read its corpus, so that it can resume on the same text.

They know no splits, shards or named fields. CSV is plain text, and only gzip is unpacked.
"""

from collections import Counter
from pathlib import Path
from typing import Any

from selftaught.files.compressed import SUFFIXES

_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet"}


def format_of(name: str) -> str:
    """json, parquet, text, or binary for what those rules could not unpack."""
    if name.lower().endswith(SUFFIXES) and not name.lower().endswith((".gz", ".gzip")):
        return "binary"
    return _FORMATS.get(Path(name.lower().removesuffix(".gz")).suffix, "text")


def topic_names(children: list[Path]) -> list[str]:
    shorts = [child.name if child.is_dir() else Path(child.name.removesuffix(".gz")).stem for child in children]
    claims = Counter(name for child, short in zip(children, shorts, strict=True) for name in {child.name, short})
    return [short if claims[short] == 1 else child.name for child, short in zip(children, shorts, strict=True)]


def text_of(value: Any) -> str | None:
    if not isinstance(value, dict):
        return value if isinstance(value, str) else None
    bodies = [value[key] for key in ("text", "content") if isinstance(value.get(key), str)]
    if body := next(filter(None, bodies), None):
        return body
    parts = [value.get("instruction"), value.get("input") or "", value.get("output")]
    if isinstance(messages := value.get("messages"), list) and messages:
        parts = [message.get("content") if isinstance(message, dict) else None for message in messages]
    if all(isinstance(part, str) for part in parts):
        return "\n".join(parts)  # type: ignore[arg-type]
    if "text" in value or "content" in value:
        return "" if bodies else None  # what remains is metadata
    joined = " ".join(each for each in value.values() if isinstance(each, str))
    # Where most of the text lies deeper, these strings are metadata too.
    return joined if joined and 2 * len(joined) >= _characters(value) else None


def _characters(value: Any) -> int:
    total, pending = 0, [value]
    while pending:
        if isinstance(value := pending.pop(), str):
            total += len(value)
        elif isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
    return total
