"""Rounds in which a model turns target problems into tasks, and trains on its own answers to them.

The phases are TTRLVR's, and three of the task types and the proposer are AZR's. Solving the target problem itself is
ours. Training sees each target problem's prompt and visible examples, and nothing else of it.
"""

import hashlib
import json
import logging
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch

from selftaught.datamodules.experience import Experience, Once
from selftaught.errors import UserError, require_at_least, require_fraction
from selftaught.files.outputs import output
from selftaught.reasoning.code import problem_files, releases, scoring
from selftaught.reasoning.code.problem_files import Entry
from selftaught.reasoning.code.problems import Asserts, Output, Problem
from selftaught.reasoning.code.sandbox import Sandbox
from selftaught.reasoning.policy.objective import AnswerBatch, Group
from selftaught.reasoning.policy.protocols import Reasoner, Samples
from selftaught.reasoning.selfplay import measuring, records
from selftaught.reasoning.selfplay.rounds import Plan, Play, Round
from selftaught.reasoning.selfplay.styles import STYLES
from selftaught.reasoning.selfplay.tasks import Task, TaskCounts
from selftaught.reasoning.selfplay.workbench import Workbench
from selftaught.run import loop
from selftaught.run.exhibits import Exhibit, Table

log = logging.getLogger(__name__)


class SelfPlay(Experience):
    """Each round solves, extracts triples, builds tasks, evaluates on them, and trains on fresh rollouts of them.

    Args:
        problems: `starter`, `mbpp`, `humaneval`, or a problem file.
        count: How many of the problems, from the first. 0 or null is all.
        skip: How many problems to pass over first, as for testing on ones that were not trained on.
        ids: The problems with these ids, in place of `count` and `skip`.
        tasks_from: A round's folder of parquet files. Every round then runs phase 5 alone, on those tasks.
        rounds: The length of the run.
        programs: Sampled for each problem in phase 1.
        input_rounds: How often the model is asked for more inputs in phase 2.
        inputs_per_round: Sampled for each problem each time.
        tasks: How many tasks of each type a round trains on.
        measurements: Samples for each problem in phase 1's report of accuracy. 0 skips it.
        measure_temperature: For that report and for phase 4.
        evaluate_tasks: Whether to run phase 4.
        style: `think` is AZR's reasoning and answer in tags. `brief` opens the reply up to the answer, for tiny models.
        temperature: Of all sampling that training uses.
        max_prompt_tokens: A task with a longer prompt is dropped.
        max_new_tokens: The length of an answer.
        samples: Answers to each task in a rollout.
        batch_size: Tasks in an optimiser step, over all ranks and accumulated batches.
        rollout_size: Tasks that are answered before training on them. Null is `batch_size`, which stays on-policy.
        epochs: Passes over each rollout.
        reward: `format` is a control, which rewards any well-formed answer.
        agreement_weight: What a solution that passes the examples loses if it disagrees with the others throughout.
        partial_credit: Reward an induced program by the share of hidden pairs that it gets right.
        timeout: Seconds for one call of a program during training.
        sandbox: Its limits.
        keep_every_n_rounds: Keep `checkpoints/round-N.ckpt` for good after these rounds. Null keeps none.
        eval_samples: For each problem, in `validate`, `test` and `predict`.
        eval_temperature: For those. Null is `temperature`.
        eval_max_new_tokens: For those and for phase 1's report. Null is `max_new_tokens`.
        samples_to: The file that `predict` writes. Null is `samples.jsonl` in the run directory.
        debug: Print every prompt and answer.
    """

    BATCH, BUDGET, MILESTONES = AnswerBatch, "rounds", "round-*.ckpt"
    RUN_FILES = ("rounds", f"checkpoints/{MILESTONES}")
    LATE_METRICS = ("round/", "rollout/")  # a round or a rollout may lack a type of task
    CHANGEABLE = (
        *("problems", "tasks_from"),  # these may move; the checkpoint knows what they must hold
        *("sandbox", "sandbox.workers", "sandbox.unsafe_no_isolation", "keep_every_n_rounds", "debug"),
        *("eval_samples", "eval_temperature", "samples_to"),
    )
    PATHS = ("problems", "tasks_from")

    def __init__(
        self,
        problems: str = releases.BUNDLED,
        count: int | None = 10,
        skip: int = 0,
        ids: list[str | int] | None = None,
        tasks_from: str | None = None,
        rounds: int = 30,
        programs: int = 4,
        input_rounds: int = 3,
        inputs_per_round: int = 5,
        tasks: TaskCounts | None = None,
        measurements: int = 5,
        measure_temperature: float = 0.05,
        evaluate_tasks: bool = True,
        style: Literal["brief", "think"] = "brief",
        temperature: float = 1.0,
        max_prompt_tokens: int = 1024,
        max_new_tokens: int = 256,
        samples: int = 4,
        batch_size: int = 24,
        rollout_size: int | None = None,
        epochs: int = 1,
        reward: Literal["correctness", "format"] = "correctness",
        agreement_weight: float = 0.5,
        partial_credit: bool = False,
        timeout: float = 10.0,
        sandbox: Sandbox | None = None,
        keep_every_n_rounds: int | None = 5,
        eval_samples: int = 8,
        eval_temperature: float | None = None,
        eval_max_new_tokens: int | None = None,
        samples_to: str | None = None,
        debug: bool = False,
    ) -> None:
        super().__init__()
        require_at_least(0, count=count, skip=skip, programs=programs, input_rounds=input_rounds)
        require_at_least(0, measurements=measurements, measure_temperature=measure_temperature)
        require_at_least(0, eval_temperature=eval_temperature)
        require_at_least(0.01, temperature=temperature, timeout=timeout)
        require_at_least(1, rounds=rounds, inputs_per_round=inputs_per_round, samples=samples, epochs=epochs)
        require_at_least(1, max_prompt_tokens=max_prompt_tokens, max_new_tokens=max_new_tokens, batch_size=batch_size)
        require_at_least(1, keep_every_n_rounds=keep_every_n_rounds, eval_samples=eval_samples)
        require_at_least(1, eval_max_new_tokens=eval_max_new_tokens, rollout_size=rollout_size)
        require_fraction(agreement_weight=agreement_weight)
        self.problems = problems
        self.selection = (count, skip, ids)
        self.tasks_from = tasks_from
        self.rounds = rounds
        self.plan = Plan(
            programs=programs,
            input_rounds=input_rounds,
            inputs_per_round=inputs_per_round,
            tasks=tasks or TaskCounts(),
            measurements=measurements,
            measure_temperature=measure_temperature,
            measure_tokens=eval_max_new_tokens,
            evaluate_tasks=evaluate_tasks,
            temperature=temperature,
            samples=samples,
            rollout_size=rollout_size or batch_size,
            format_only=reward == "format",
            agreement_weight=agreement_weight,
            partial_credit=partial_credit,
        )
        self.style = STYLES[style]
        self.max_prompt_tokens = max_prompt_tokens
        self.max_new_tokens = max_new_tokens
        self.batch_size = batch_size
        self.epochs = epochs
        self.timeout = timeout
        self.sandbox = sandbox or Sandbox()
        self.keep_every_n_rounds = keep_every_n_rounds
        self.eval_samples = eval_samples
        self.eval_temperature = temperature if eval_temperature is None else eval_temperature
        self.eval_max_new_tokens = eval_max_new_tokens
        self.samples_to = samples_to
        self.debug = debug

        self._entries: list[Entry] = []
        self._stored_tasks: list[Task] | None = None
        self._round = Round()
        self._groups: list[Group] = []
        self._steps = self._served = 0
        self._trained_on: list[str] = []
        self._digest = ""
        self._answers: list[dict[str, Any]] = []

    # Problems

    def prepare_data(self) -> None:
        """Read the files and try the sandbox, to fail early."""
        if self.tasks_from is not None and self.attached.state.fn == "fit":
            from selftaught.reasoning.selfplay.task_files import read_tasks

            self._stored_tasks = self._stored_tasks or read_tasks(Path(self.tasks_from).expanduser())
        else:
            self._read_problems()
        if self.attached.state.fn != "predict":
            self.sandbox.start()

    def _read_problems(self) -> None:
        if not self._entries:
            self.sandbox.hide(path := releases.locate(self.problems))
            self._entries = problem_files.select(problem_files.read_problems(path), *self.selection)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.prepare_data()
        if not isinstance(module := self.attached.lightning_module, Samples):
            raise UserError("SelfPlay needs a module that samples answers, such as RLVR.")
        if stage == "fit":
            if self.plan.samples < cast(Reasoner, module).fewest_samples:
                raise UserError("This estimator compares a task's answers with one another. Set samples to 2 or more.")
            self.validate_only_on_request()
            seen = [task.problem or task for task in self._stored_tasks or []]
            problems = [entry.problem for entry in self._entries]
            self._trained_on = list(map(_fingerprint, seen or problems))
            self._digest = _digest(json.dumps([asdict(each) for each in self._stored_tasks or problems]))
        self._trained_on = list(dict.fromkeys([*self._starting_state().get("trained_on", []), *self._trained_on]))

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self.sandbox.close()

    def _bench(self, *key: int) -> Workbench:
        trainer = self.attached
        return Workbench(
            cast(Reasoner, trainer.lightning_module),
            self.style,
            self.sandbox,
            self.max_prompt_tokens,
            self.max_new_tokens,
            self.timeout,
            (self.seed, *key),
            trainer.global_rank,
            trainer.world_size,
            lambda value: loop.gather_objects(trainer, value),
            self.announce,
            self.debug,
        )

    # Training

    @property
    def _between_rollouts(self) -> bool:
        return self._served == self._steps * self.epochs * self.attached.accumulate_grad_batches

    @property
    def _between_rounds(self) -> bool:
        return self._between_rollouts and self._round.rollouts_left == 0

    @property
    def progress(self) -> float:
        """Phases 1 to 4 count as much as a rollout, and a rollout's sampling as much as its training."""
        current, batches = self._round, self._steps * self.epochs * self.attached.accumulate_grad_batches
        untrained = 1 - self._served / batches if batches else 0
        return (current.number - (current.rollouts_left + untrained / 2) / (current.rollouts + 1)) / self.rounds

    @property
    def finished(self) -> bool:
        return self._between_rounds and self._round.number >= self.rounds

    @property
    def milestone(self) -> str | None:
        number, every = self._round.number, self.keep_every_n_rounds
        return f"round-{number:03d}" if every and number % every == 0 and self._between_rounds else None

    @property
    def consumed(self) -> dict[str, int]:
        return {"tokens": self._round.tokens}

    @property
    def position(self) -> dict[str, float]:
        return {"rounds_done": self.progress * self.rounds}

    def exhibits(self, scratch: Path) -> dict[str, Exhibit]:
        """Up to 200 of the latest rollout's answers, evenly spaced. A resumed run has none until its next."""
        shown = self._answers[:: -(-len(self._answers) // 200) or 1]
        return {"answers": Table(list(shown[0]), [list(row.values()) for row in shown])} if shown else {}

    def next_batch(self, rng: np.random.Generator) -> AnswerBatch:
        trainer = self.attached
        if self._between_rollouts:
            self._roll_out()
        steps, part = divmod(self._served, trainer.accumulate_grad_batches)
        epoch, step = divmod(steps, self._steps)
        shuffle = self._bench(self._round.number).rng(f"order {self._round.rollouts_left} {epoch}")
        places = np.array_split(shuffle.permutation(len(self._groups)), self._steps)[step]
        groups = [self._groups[place] for place in places]
        self._served += 1
        parts = trainer.world_size * trainer.accumulate_grad_batches
        own = groups[part * trainer.world_size + trainer.global_rank :: parts]
        return AnswerBatch(own, sum(len(group.advantages) for group in groups), self.plan.temperature)

    def _roll_out(self) -> None:
        number = self._round.number + self._between_rounds
        writes = self.run_dir is not None and self.attached.is_global_zero
        folder = records.round_folder(self.run_dir, number) if self.run_dir and writes else None
        play = Play(self._bench(number), self.plan, folder, f"Round {number}/{self.rounds}")
        if self._between_rounds:
            if self.run_dir and writes:
                records.set_aside_after(self.run_dir, self._round.number)
            self._round = play.begin(self._round, self._entries, self._stored_tasks)
            loop.measure(self.attached, self._round.statistics)
        self._groups = play.bench.model.estimate(play.roll_out(self._round), self.plan.temperature)
        loop.measure(self.attached, self._round.rollout_statistics)
        self._answers = play.answers
        # A rollout that can teach nothing still takes an empty step, so that it is logged, saved and can be stopped.
        self._steps, self._served = max(1, math.ceil(len(self._groups) / self.batch_size)), 0

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # the policy lays the tokens out first

    def feed_back(self) -> None:
        trainer = self.attached
        if self.starts_step and loop.metrics_are_due(trainer):
            counts = {"train/round": self._round.number, "train/tokens": self._round.tokens}
            loop.log_row(trainer, counts | self._round.statistics | self._round.rollout_statistics)

    # Whole sets of problems

    def evaluate(self, hidden: bool) -> dict[str, float]:
        """Sampled and greedy pass rates, on the hidden tests or on the prompts' own examples."""
        self._read_problems()
        bench, entries = self._bench(0), self._entries
        if not hidden:
            entries = [Entry(p, h if isinstance(h, Output) else Asserts(p.examples)) for p, h in entries]
            entries = [each for each in entries if each.problem.examples or each.problem.input is not None]
            if not entries:
                raise UserError("validate scores the prompts' examples, and these problems have none. Use test.")
        results = measuring.report(bench, entries, self.eval_samples, self.eval_temperature, self.eval_max_new_tokens)
        trained_on = sum(_fingerprint(entry.problem) in self._trained_on for entry in entries)
        if self.attached.is_global_zero and trained_on and self.attached.state.fn != "fit":
            log.info("Training saw the prompts of %d of these %d problems.", trained_on, len(entries))
        if hidden and (count := scoring.visible_only(entries)):
            results["visible_only"] = count / len(entries)
            if self.attached.is_global_zero:
                log.warning("visible-only: %d of these problems have no hidden tests; their examples count.", count)
        return results | {"trained_on": trained_on / len(entries)}

    def _write_samples(self) -> str:
        folder = self.run_dir if self.run_dir and self.has_checkpoint else Path()
        path = Path(self.samples_to or folder / "samples.jsonl").expanduser()
        if path.exists() and (not path.is_file() or path.samefile(releases.locate(self.problems))):
            raise UserError(f"samples_to names {path}, which is the problem file or not a plain file. Choose another.")
        samples = measuring.sample(
            self._bench(0), self._entries, self.eval_samples, self.eval_temperature, self.eval_max_new_tokens
        )
        if self.attached.is_global_zero:
            with output(path) as temporary:
                temporary.write_text("".join(json.dumps(sample._asdict()) + "\n" for sample in samples))
        return f"{samples[0].solution}\n\nThat is the first of {len(samples):,} samples in {path}."

    def val_dataloader(self) -> Once:
        return Once(lambda: self.evaluate(hidden=False))

    def test_dataloader(self) -> Once:
        return Once(lambda: self.evaluate(hidden=True))

    def predict_dataloader(self) -> Once:
        return Once(self._write_samples)

    # State. Every rank holds all of it, so the number of ranks may change.

    def input_digests(self) -> dict[str, str]:
        """Hidden tests count only where they are scored."""
        return {"problems": self._digest if self.attached.state.fn == "fit" else _digest(repr(self._entries))}

    def _changed_inputs(self, state: dict[str, Any]) -> list[str]:
        return [f"the tasks in {self.tasks_from or self.problems}"] * (state["digest"] != self._digest)

    def shared_state(self) -> dict[str, Any]:
        rollout = {"groups": [tuple(group) for group in self._groups], "steps": self._steps, "served": self._served}
        return {
            "trained_on": self._trained_on,
            "digest": self._digest,
            "round": self._round.state(),
            "rollout": rollout,
        }

    def check_shared_state(self, state: dict[str, Any]) -> None:
        if "trained_on" not in state:
            raise UserError("The checkpoint was not saved with SelfPlay.")
        own = self._trained_on if self.attached.state.fn == "fit" else []
        self._trained_on = list(dict.fromkeys([*state["trained_on"], *own]))

    def load_shared_state(self, state: dict[str, Any]) -> None:
        rollout = state["rollout"]
        self._round, self._groups = Round.from_state(state["round"]), [Group(*each) for each in rollout["groups"]]
        self._steps, self._served = rollout["steps"], rollout["served"]
        accumulated = self.attached.accumulate_grad_batches
        self._served = self._served * accumulated // self._was("trainer.accumulate_grad_batches", accumulated)
        full = self._steps * self.epochs * accumulated
        was_over = self._served == self._steps * self._was("data.epochs", self.epochs) * accumulated
        # Answers that were sampled at another temperature would be off-policy.
        self._served = full if was_over or self._alters("data.temperature") else min(self._served, full)
        if self._branch and self._branch.alters("data") and self._round.rollouts_left:
            self._note(f"Round {self._round.number} keeps its tasks, and the size of its rollouts.")


def _fingerprint(seen: Problem | Task) -> str:
    """Of what training sees, without the id, which differs between copies of one data set."""
    return _digest(seen.prompt + (seen.input or "") if isinstance(seen, Problem) else seen.message or "")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
