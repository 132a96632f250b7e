"""Accuracy on target problems, for reports. This is the only part of a round that opens the hidden tests."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from selftaught.errors import UserError
from selftaught.reasoning.code.problem_files import Entry
from selftaught.reasoning.code.problems import Output, Problem
from selftaught.reasoning.code.scoring import Scorer, Verdict, summary
from selftaught.reasoning.selfplay import rewards
from selftaught.reasoning.selfplay.tasks import Task
from selftaught.reasoning.selfplay.workbench import Workbench

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    task_id: str
    solution: str
    """A program; for a ready-made program, its predicted output."""


def target_task(problem: Problem) -> Task:
    return Task("solve", problem=problem) if problem.input is None else Task("deduction", problem.prompt, problem.input)


def sample(
    bench: Workbench, entries: Sequence[Entry], count: int, temperature: float, max_new_tokens: int | None
) -> list[Sample]:
    """`count` for each problem. A malformed answer, or a prompt that is too long, gives an empty solution."""
    tasks = [target_task(entry.problem) for entry in entries]
    asked = bench.ask(tasks, count, temperature, "measurement", max_new_tokens, forgiving=True)
    unasked = [entry.problem.task_id for entry, each in zip(entries, asked, strict=True) if not each.answers]
    if unasked and bench.rank == 0:
        log.warning(
            "%d prompts pass max_prompt_tokens or the model's context, and count as failed: %s.",
            *(len(unasked), ", ".join(unasked[:5])),
        )
    return [
        Sample(entry.problem.task_id, reading.text if reading else "")
        for entry, each in zip(entries, asked, strict=True)
        for reading in [answer.reading for answer in each.answers] or [None] * count
    ]


def score(bench: Workbench, entries: Sequence[Entry], samples: Sequence[Sample]) -> list[tuple[str, Verdict]]:
    known = {entry.problem.task_id: entry for entry in entries}

    def work(own: Sequence[Sample]) -> list[Verdict | str]:
        try:
            verdicts = dict(Scorer(bench.sandbox).score([(known[name], solution) for name, solution in own]))
        except UserError as error:  # every rank must hear of it
            return [str(error)] * len(own)
        return [verdicts[place] for place in range(len(own))]

    results = bench.shared(work, samples)
    for error in (each for each in results if isinstance(each, str)):
        raise UserError(error)
    return [
        (each.task_id, result) for each, result in zip(samples, results, strict=True) if isinstance(result, Verdict)
    ]


def report(
    bench: Workbench, entries: Sequence[Entry], count: int, temperature: float, max_new_tokens: int | None
) -> dict[str, float]:
    """Pass rates from `count` samples and from greedy decoding, and for ready-made programs also abduction's."""
    bench.enter("Sampling answers")
    results = summary(score(bench, entries, sample(bench, entries, count, temperature, max_new_tokens)))
    results["greedy_pass@1"] = results["pass@1"]
    if temperature:
        bench.enter("Decoding greedily")
        greedy = summary(score(bench, entries, sample(bench, entries, 1, 0.0, max_new_tokens)))
        results["greedy_pass@1"] = greedy["pass@1"]
    tasks = [Task("abduction", p.prompt, output=hidden.literal) for p, hidden in entries if isinstance(hidden, Output)]
    if tasks:
        bench.enter("Finding inputs")
        grades = rewards.grade(bench, bench.ask(tasks, count, temperature, "abduction", max_new_tokens))
        results["abduction_accuracy"] = sum(each.right for group in grades for each in group) / (count * len(tasks))
    return results
