"""What the compiler says that it did to each loop."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from selftaught.unroll.source import Position, located

PASSES = "loop-unroll|loop-vectorize"
_DOCUMENT = re.compile(r"^--- !Passed\n(.*?)^\.\.\.$", re.MULTILINE | re.DOTALL)
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Effect(NamedTuple):
    """Inlining and remainders make several loops of one, so this is the most that any of them got."""

    unroll: int = 1
    fully_unrolled: bool = False
    vector_width: int = 1
    interleave: int = 1

    def describe(self, requested: int = 0) -> str:
        parts = ["not unrolled" if self.unroll == 1 else f"unrolled ×{self.unroll}"]
        if self.fully_unrolled:
            parts = ["fully unrolled"]
        elif requested and self.unroll != requested:
            parts[0] += " (request ignored)"
        parts += [f"vector width {self.vector_width}"] * (self.vector_width > 1)
        return ", ".join(parts + [f"interleaved ×{self.interleave}"] * (self.interleave > 1))


def effects_of(record: str, folder: Path) -> dict[Position, Effect]:
    """From an optimisation record. A loop that it does not name was left as it is."""
    found: dict[Position, dict[str, int]] = defaultdict(dict)
    for document in _DOCUMENT.findall(record):
        remark: dict[str, Any] = yaml.load(document, _LOADER)
        if place := remark.get("DebugLoc"):
            own = found[Position(located(place["File"], folder), int(place["Line"]), int(place["Column"]))]
            for key, value in (item for argument in remark.get("Args", []) for item in argument.items()):
                if key in ("UnrollCount", "VectorizationFactor", "InterleaveCount"):
                    key = remark["Name"] if key == "UnrollCount" else key
                    own[key] = max(own.get(key, 1), int(value.rpartition(" ")[2]))  # "vscale x 4"
    return {
        position: Effect(
            own.get("PartialUnrolled", 1),
            own.keys() == {"FullyUnrolled"},
            own.get("VectorizationFactor", 1),
            own.get("InterleaveCount", 1),
        )
        for position, own in found.items()
    }
