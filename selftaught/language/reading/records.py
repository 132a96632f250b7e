"""How the records of one file give their text, topic and split, as the settings say or as its first records show."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from selftaught.errors import UserError, did_you_mean, listed
from selftaught.files.text import Notice
from selftaught.language.reading.fields import ABSENT, BODIES, USUAL, Fields, names_in, reach, usual_text, words_of
from selftaught.language.reading.guessing import guess, holds_text
from selftaught.language.reading.names import SPLIT_WORDS, clean

TOPIC_CHARACTERS = 200
_FIELDS_LISTED = 40
_SPLIT_KEYS = ("split", "Split", "SPLIT")


class NoTextError(UserError):
    """No field of a file's records is known to hold their text."""


class OnlyMetadataError(NoTextError):
    """No field of them could hold it."""


class Skip(Exception):
    """A record is left out, for this reason."""


def columns_for(fields: Fields, names: list[str], text: Sequence[str] = ()) -> list[str]:
    """The columns that hold these fields, or all if the text's are yet to be found."""

    def holding(wanted: Sequence[str]) -> list[str]:
        return [name for name in names if any(each == name or each.startswith(f"{name}.") for each in wanted)]

    named = [fields.text, *_parts(fields.text)] if fields.text else []
    if not text and not (holding(named) if named else set(BODIES) & set(names)):
        return names
    usual = USUAL if not named or fields.optional else ()
    return holding([*text, *named, *usual, fields.topic or "", *_SPLIT_KEYS])


def _parts(name: str) -> list[str]:
    return [part.strip() for part in name.split(",") if part.strip()]


class Reading:
    """`unseen` holds each field that a setting names and that no record has had yet, with that setting."""

    def __init__(self, path: Path, fields: Fields, sample: list[Any], notice: Notice) -> None:
        self.path, self.notice = path, notice
        self.named = self._named(fields.text, sample)
        self.topic_field = fields.topic
        self._split_key = next((key for key in _SPLIT_KEYS[1:] if _has(sample, key)), _SPLIT_KEYS[0])
        self.guessed: list[str] = []
        self._said: set[tuple[str, ...]] = set()
        settings = dict.fromkeys(self.named, "text_field") | ({fields.topic: "topic_field"} if fields.topic else {})
        self.unseen = {name: setting for name, setting in settings.items() if not _has(sample, name)}
        # Spark and pandas keep a partition's column in the folder's name alone.
        partitions = dict(part.split("=", 1) for part in path.parent.parts if "=" in part)
        self._partition = None
        if fields.topic in self.unseen and fields.topic in partitions:
            self._partition = unquote(partitions[fields.topic])
            del self.unseen[fields.topic]
        if fields.optional:
            self.named = [] if self.unseen.keys() & self.named else self.named
            self.topic_field, self.unseen = None, {}
        if not self.named:
            self._guess([each for each in sample if _is_unusual(each)], sample)

    @staticmethod
    def _named(name: str | None, sample: list[Any]) -> list[str]:
        return [] if name is None else [name] if _has(sample, name) else _parts(name)

    def _guess(self, unusual: list[dict[str, Any]], sample: list[Any]) -> None:
        if unusual and 2 * len(unusual) > len(sample):
            self.guessed = guess(unusual, [self.topic_field or ""])
            shapes = {tuple(record) for record in unusual}
            if not self.guessed and len(shapes) > 1 and 2 * sum(map(_is_named, unusual)) >= len(unusual):
                return  # records of several kinds, each of which is judged alone
            if not self.guessed and not holds_text(sample):
                raise OnlyMetadataError(
                    f"no field holds text. Its records have {_listing(sample)}. If one does, set --data.text_field."
                )
            # A line of text in that place is the first row of a table that has no header.
            if not self.guessed or any(name.count(" ") > 3 for name in self.guessed):
                raise NoTextError(
                    f"it is not clear which field holds the text. Its records have {_listing(sample)}. "
                    "Name one with --data.text_field, or several with commas between them."
                )
            self._say(self.guessed, unusual)

    def _say(self, taken: list[str], records: list[dict[str, Any]]) -> None:
        if tuple(taken) not in self._said:
            self._said.add(tuple(taken))
            others = list({name: None for record in records for name in record if name not in taken})
            self.notice(
                f"{self.path}: the text is taken from {' and '.join(taken)}{', joined' * (len(taken) > 1)}"
                f"{f', and not from {listed(others)}' * bool(others)}; --data.text_field chooses otherwise"
            )

    def misspelt(self, sample: list[Any]) -> str:
        """What to say of a field that stays unseen."""
        name, setting = next(iter(self.unseen.items()))
        known = names_in(sample)
        same = [each for each in known if name.lower() in (each.lower(), each.rpartition(".")[2].lower())]
        hint = f"Did you mean {same[0]}?" if same else did_you_mean(name, known)
        return f"{setting} is {name!r}, which its records do not have. They have {_listing(sample)}. {hint}".rstrip()

    def look_for_unseen(self, record: Any) -> None:
        self.unseen = {name: setting for name, setting in self.unseen.items() if reach(record, name) is ABSENT}

    def text(self, record: Any) -> str:
        if self.named:
            lines = [line for name in self.named if (line := words_of(reach(record, name))) is not None]
            if not lines:
                inner = [each for name in self.named for each in _inside(reach(record, name), name)]
                raise Skip(
                    f"no text in its field {', '.join(self.named)}{f', which has {listed(inner)}' * bool(inner)}"
                )
            return "\n".join(lines)
        if (text := usual_text(record)) is not None:
            return text
        if not _is_unusual(record):
            raise Skip("no text in this record" + f", which has {_listing([record])}" * isinstance(record, dict))
        if not (names := [name for name in record if name in self.guessed]):
            if not (names := guess([record], [self.topic_field or ""], by_name=True)):
                raise Skip(f"no text in this record, which has {_listing([record])}")
            self._say(names, [record])
        if not (parts := [record[name] for name in names if isinstance(record[name], str)]):
            raise Skip(f"no text in its field {', '.join(names)}")
        return " ".join(parts)

    def topic(self, record: Any) -> str | None:
        if self.topic_field is None:
            return None
        value = self._partition or reach(record, self.topic_field)
        if isinstance(value, list) and len(value) < 2:
            value = value[0] if value else None
        if isinstance(value, float):  # pandas makes floats of a column of whole numbers that has gaps
            value = None if math.isnan(value) else int(value) if value.is_integer() else value
        if isinstance(value, dict | list):
            inner = listed(_inside(value, self.topic_field))
            raise Skip(f"its topic_field {self.topic_field} holds several values{f': {inner}' * bool(inner)}")
        if value is ABSENT or value is None or not (name := (words_of(value) or str(value)).strip()):
            raise Skip(f"no topic in its field {self.topic_field}")
        if len(name) > TOPIC_CHARACTERS:
            raise Skip(f"its topic_field {self.topic_field} has more than {TOPIC_CHARACTERS} characters")
        return name if name.isprintable() else clean(name)

    def split(self, record: Any) -> str | None:
        if not isinstance(record, dict) or not isinstance(name := record.get(self._split_key), str):
            return None
        if (split := SPLIT_WORDS.get(name.strip().lower())) is None and ("split",) not in self._said:
            self._said.add(("split",))
            self.notice(f"{self.path}: records whose split is {name!r}, or another unknown word, count as having none")
        return split


def _has(sample: list[Any], name: str) -> bool:
    return any(reach(record, name) is not ABSENT for record in sample)


def _inside(value: Any, name: str) -> list[str]:
    return names_in([{name: value}]) if isinstance(value, dict) and value else []


def _is_unusual(record: Any) -> bool:
    """Beside a `text` that is null, what remains is metadata."""
    return isinstance(record, dict) and usual_text(record) is None and not any(key in record for key in BODIES)


def _is_named(record: dict[str, Any]) -> bool:
    return bool(guess([record], by_name=True))


def _listing(records: list[Any]) -> str:
    return listed([clean(name[:60]) for name in names_in(records)], _FIELDS_LISTED) or "no fields"
