"""Counts how often a run takes each edge between blocks. It edits the IR, so it needs no profiling runtime."""

import re
from collections import Counter
from itertools import takewhile

from selftaught.unroll.ir import Function, Module

_REPORT = re.compile(rb"^selftaught-edge (\d+) (\d+)\r?$", re.MULTILINE)
_END = b"selftaught-edges-end"
# It reports on standard error, which also comes back from a runner on another machine.
_RUNTIME = """#include <stdio.h>
static unsigned long long counts[EDGES];
void selftaught_count(int edge) { counts[edge]++; }
__attribute__((destructor)) static void report(void) {
    for (int edge = 0; edge < EDGES; edge++)
        if (counts[edge]) dprintf(2, "\\nselftaught-edge %d %llu", edge, counts[edge]);
    dprintf(2, "\\nselftaught-edges-end\\n");
}
"""


class Profile:
    """`ir` and `runtime` link into the counting program."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._numbers: dict[tuple[str, str | None, str], int] = {}
        self._counts: Counter[int] = Counter()
        lines = list(module.lines)
        for function in module.functions:
            for name in function.order:
                block = function.blocks[name]
                place = block[len(list(takewhile(lambda each: each.opcode in ("phi", "landingpad"), block)))].line
                if not (sources := function.predecessors[name]):
                    edge = str(self._number(function, None, name))
                else:
                    edge = f"%selftaught.{place}"
                    cases = ", ".join(f"[{self._number(function, each, name)}, %{each}]" for each in sources)
                    lines[block[0].line - 1] += f"\n  {edge} = phi i32 {cases}"
                lines[place] = f"  call void @selftaught_count(i32 {edge})\n{lines[place]}"
        self.ir = "\n".join([*lines, "declare void @selftaught_count(i32)\n"])
        self.runtime = f"#define EDGES {len(self._numbers) + 1}\n{_RUNTIME}"

    def _number(self, function: Function, source: str | None, target: str) -> int:
        return self._numbers.setdefault((function.name, source, target), len(self._numbers))

    def read(self, stderr: bytes) -> bool:
        """Whether the run reported at all."""
        for edge, count in _REPORT.findall(stderr):
            self._counts[int(edge)] += int(count)
        return _END in stderr

    def edge(self, function: Function, source: str | None, target: str) -> int:
        return self._counts[self._numbers.get((function.name, source, target), -1)]

    def block(self, function: Function, name: str) -> int:
        return sum(self.edge(function, source, name) for source in {None, *function.predecessors[name]})

    def instructions(self, function: Function, blocks: list[str]) -> int:
        return sum(self.block(function, name) * len(function.blocks[name]) for name in blocks)

    @property
    def total(self) -> int:
        return sum(self.instructions(function, list(function.blocks)) for function in self._module.functions)
