"""The end of a search: checking the winner as it will be written, and saying what came of it."""

from pathlib import Path
from typing import NamedTuple

from selftaught.unroll.ratios import Verdict
from selftaught.unroll.runs import WrongRunError
from selftaught.unroll.source import ACTION_NAMES, FACTORS, MAIN
from selftaught.unroll.subject import Choice, Subject
from selftaught.unroll.toolchain import ToolError


class Outcome(NamedTuple):
    choice: Choice
    """What is written: the winner if it stands clear of the noise, and otherwise no change."""
    text: bytes
    verdict: Verdict | None
    """The winner's, if there was one and it behaved."""
    failure: str | None = None


def plainest(subject: Subject, choice: Choice) -> Choice:
    """The same machine code with no needless pragma."""
    for place in range(len(choice)):
        without = (*choice[:place], 0, *choice[place + 1 :])
        choice = without if subject.build(without).code == subject.build(choice).code else choice
    return choice


def conclude(subject: Subject, winner: Choice, original: bytes) -> Outcome:
    failure = None
    # A program that prints its file's name or line numbers keeps them only with `#line` directives.
    for numbered in (False, True) if any(winner := plainest(subject, winner)) else ():
        try:
            [verdict] = subject.confirm([winner], numbered)
        except (WrongRunError, ToolError) as error:
            failure = str(error) if isinstance(error, WrongRunError) else "did not build"
            continue
        if verdict.clear:
            return Outcome(winner, subject.written(winner, numbered), verdict)
        return Outcome(subject.untouched, original, verdict)
    return Outcome(subject.untouched, original, None, failure)


def report(subject: Subject, outcome: Outcome, measured: list[Choice], out: Path) -> str:
    rows = [("loop", "share", "trips", "factor", f"at {subject.builder.level}", "as written")]
    before, after = (subject.build(choice).effects for choice in (subject.untouched, outcome.choice))
    for loop, action, old, new in zip(subject.loops, outcome.choice, before, after, strict=True):
        figures = f"{loop.share:.0%}", f"{loop.features['trips']:,.0f}"
        rows.append(
            (subject.place(loop), *figures, ACTION_NAMES[action], old.describe(), new.describe(FACTORS[action]))
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    for loop in (loop for loop in subject.hot_loops if loop not in subject.loops):
        lines.append(f"Not tuned: {subject.place(loop)} ({loop.share:.0%}) {loop.skipped or 'is beyond --max_loops'}.")

    failures = [failure for choice in measured if (failure := subject.measure(choice).failure)]
    lines += ["", f"{len(measured)} builds {'modelled' if subject.settings.modelled else 'measured'}."]
    if failures:
        lines[-1] += f" {len(failures)} were rejected; the first {failures[0]}."
    figure = outcome.verdict and outcome.verdict.describe(subject.settings.modelled)
    if not any(outcome.choice):
        lines += [f"The best, checked afresh: {figure}."] if figure else []
        lines += [f"The best was rejected when checked afresh: it {outcome.failure}."] if outcome.failure else []
        lines.append(f"No gain stands clear of the noise, so {out} is the source unchanged.")
        return "\n".join(lines)
    lines.append(f"Speed-up over {subject.builder.level}: {figure}.")
    lines.append(f"Wrote {out}. Its output and exit status equal the original's.")
    changed = [loop for loop, action in zip(subject.loops, outcome.choice, strict=True) if action]
    if headers := sorted({loop.start.file for loop in changed} - {MAIN}):
        lines.append(
            f"It holds a copy of {', '.join(headers)}, with the pragmas; the headers themselves are untouched."
        )
    return "\n".join(lines)
