"""What an unquoted word means, in a config or a flag.

YAML 1.1 reads `010` as 8, `1:30` as 90 and `1e3` as text. Here a number is decimal unless it begins with 0x, 0o or 0b,
and a time or a date is text. A number or a truth value remembers how it was written, for a setting that takes text.
"""

import re
from decimal import Decimal
from typing import Any, Self

import yaml

TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9]+(?:_[0-9]+)*"
PATTERNS = {
    "bool": re.compile(r"(?:[yY]es|YES|[nN]o|NO|[tT]rue|TRUE|[fF]alse|FALSE|[oO]n|ON|[oO]ff|OFF)\Z"),
    "int": re.compile(rf"[-+]?(?:{_DIGITS}|0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)\Z"),
    "float": re.compile(
        rf"(?:[-+]?(?:(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?|\.(?:inf|Inf|INF))"
        r"|\.(?:nan|NaN|NAN))\Z"
    ),
}
_LONGEST_NUMBER = 400


class Spelled:
    """A value that YAML would have written in another way. It is pickled as the bare value."""

    text: str
    bare: Any

    def __repr__(self) -> str:
        return self.text

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.bare), (self.bare,)


class _SpelledInt(Spelled, int):
    pass


class _SpelledFloat(Spelled, float):
    pass


yaml.SafeDumper.add_multi_representer(
    Spelled, lambda dumper, value: dumper.represent_scalar(TAG + type(value.bare).__name__, value.text)
)


def meaning(text: str) -> Any:
    """The number or truth value that `text` stands for, or else the text."""
    if PATTERNS["bool"].match(text):
        value: Any = text.lower() in ("yes", "true", "on")
    elif len(text) > _LONGEST_NUMBER:
        return text
    elif PATTERNS["int"].match(text):
        value = int(text, 0 if re.search("[xob]", text) else 10)
    elif PATTERNS["float"].match(text):
        value = float(re.sub(r"\.(?=[inIN])", "", text))
    else:
        return text
    if spelling(value) == text:
        return value
    spelled = _SpelledFloat(value) if isinstance(value, float) else _SpelledInt(value)
    spelled.text, spelled.bare = text, value
    return spelled


def spelling(value: Any) -> str:
    """How a value that `meaning` gave was written."""
    return value.text if isinstance(value, Spelled) else yaml.representer.SafeRepresenter().represent_data(value).value


def bare(value: Any) -> Any:
    return value.bare if isinstance(value, Spelled) else value


def whole(value: Any) -> int | None:
    """The integer that a number or its text equals exactly. Written with a point or an exponent, it is below 2**63."""
    value = meaning(value.strip()) if isinstance(value, str) else value
    if type(number := bare(value)) is int:
        return number
    if type(number) is not float or not abs(number) < 2**63:
        return None
    if not number:  # or an exponent may be too large for Decimal
        return None if re.match(r"[^eE]*[1-9]", spelling(value)) else 0
    exact = Decimal(spelling(value))  # a float has only 16 digits
    return int(exact) if exact == int(exact) else None


def count(text: str) -> int:
    """As argparse's `type`, in place of `int`."""
    if (number := whole(text)) is None:
        raise ValueError(f"Expected a whole number. Got value: {text}")
    return number
