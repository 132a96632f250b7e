"""Pampar's token table: which of 52 zones a token belongs to by its spelling, and how surely.

Zones 1-15 are syntax, 16-30 semantics, 31-42 logic and 43-52 structure. The word lists cover Python, JavaScript and
TypeScript, Rust, SQL and Bash.
"""

import re

import torch

from selftaught.language.tokenizer import Tokenizer

ZONES = 52
TERRITORIES = (15, 15, 12, 10)
"""Zones in each territory."""

_WORDS = {
    1: "def function fn lambda procedure",
    2: "class struct enum trait impl interface extends implements table",
    3: "import export require use mod crate extern source",
    4: "return yield",
    5: "if elif else match case switch default when then fi esac where having",
    6: "for while loop do done until break continue",
    7: "try except finally raise catch throw panic trap assert",
    8: "async await",
    9: "public private protected static abstract readonly pub mut unsafe override global nonlocal",
    10: "let const var type pass del with as local declare select insert update delete create drop alter",
    11: "( ) ()",
    12: "[ ] []",
    13: "{ } {}",
    14: ", ; : ... `",
    15: "# // /* */ -- /// #!",
    16: "self this cls super",
    19: "args kwargs *args **kwargs arguments argv $@",
    21: "0 1 -1",
    22: "0.0 1.0 nan inf infinity",
    23: "' \" ''' \"\"\" '' \"\"",
    24: "true false",
    25: "none null nil undefined",
    26: "int float str bool bytes complex number string boolean void char i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 "
    "usize isize integer varchar",
    27: "list dict set tuple frozenset array vec hashmap hashset record",
    28: "optional union any callable iterable iterator generic typevar promise option result box",
    29: "print len range enumerate zip map filter sorted sum min max abs open isinstance getattr setattr console "
    "println echo printf count avg",
    30: "__init__ __name__ __main__ __repr__ __str__ __call__",
    31: "+ - * / % ** ++",
    32: "== != < > <= >= === !== <> is in like between -eq -ne -lt -gt",
    33: "and or not && || !",
    34: "& | ^ ~ << >> >>>",
    35: "= += -= *= /= %= //= **= &= |= ^= <<= >>= :=",
    36: ". :: ?.",
    37: "?? ??= coalesce",
    43: "-> =>",
    52: "from",
}
_ZONE_OF = {word: zone for zone, words in reversed(_WORDS.items()) for word in words.split()}
_SHAPES = [
    (re.compile(pattern, re.DOTALL), zone, confidence)
    for pattern, zone, confidence in (
        (r"__\w+__", 30, 0.95),
        (r"[a-z_][a-z0-9_]*!", 29, 0.9),
        (r"-?(\d+|0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+)", 21, 0.95),
        (r"-?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?", 22, 0.95),
        (r"[frbFRB]{0,2}['\"].*", 23, 0.9),
        (r"\$\{?\w+\}?", 16, 0.85),
        (r"@\w+", 29, 0.7),
        (r"[A-Z][A-Z0-9_]+", 18, 0.7),
        (r"[A-Z]\w*", 18, 0.85),
        (r"[a-z0-9]*_[a-z0-9_]*", 16, 0.6),
        (r"[^\W\d]\w*", 16, 0.5),
    )
]


def classify(text: str) -> tuple[int, float]:
    """A token's zone, from 1, and the confidence in it. `text` is decoded, so it carries no tokenizer's markers."""
    if not text:
        return 49, 0.5
    if text.isspace():
        return (48, 1.0) if "\n" in text else (47, 1.0) if "\t" in text or "    " in text else (49, 0.8)
    word = text.strip()
    if zone := _ZONE_OF.get(word) or _ZONE_OF.get(word.lower()):
        return zone, 1.0
    return next(((zone, confidence) for shape, zone, confidence in _SHAPES if shape.fullmatch(word)), (16, 0.3))


def zone_table(tokenizer: Tokenizer) -> torch.Tensor:
    """uint8 [vocabulary, 52], holding 255 times the confidence in each token's one zone."""
    found = [classify(tokenizer.token_text(index)) for index in range(tokenizer.vocab_size)]
    zones = torch.tensor([[zone - 1] for zone, _ in found])
    confidences = torch.tensor([[int(255 * confidence)] for _, confidence in found], dtype=torch.uint8)
    return torch.zeros(len(found), ZONES, dtype=torch.uint8).scatter(1, zones, confidences)
