"""A family of tasks, served as the weights that adapting to them gives."""

import json
import re
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from selftaught.datamodules.digests import NamedFiles
from selftaught.datamodules.experience import Experience, Once
from selftaught.errors import UserError, did_you_mean, listed, require_at_least
from selftaught.rl.collector import tensors_of
from selftaught.rl.environments import InProcess, View
from selftaught.rl.evaluation import TEST_SEED, VALIDATION_SEED, play_episodes
from selftaught.rl.policy import Policy
from selftaught.rl.protocols import Adapter, Targets
from selftaught.rl.recipe import EnvRecipe
from selftaught.rl.spaces import require_supported
from selftaught.run import loop

_TASK_KEYS = ("name", "env", "env_kwargs", "wrappers")
_SPLITS = {"fit": "train", "validate": "validation", "test": "test", "predict": "test"}
_SEEDS = {"validation": VALIDATION_SEED, "test": TEST_SEED}


class MetaTasks(Experience):
    """Each optimiser step adapts the current weights to some tasks, which the ranks share among them.

    A task is a mapping with any of `name`, `env`, `env_kwargs` and `wrappers`, as `Rollouts` takes them. All tasks must
    have the same spaces.

    Args:
        env: The Gymnasium id for tasks that name none.
        env_kwargs: For all tasks, beneath their own.
        tasks: For training.
        validation_tasks: For `validate`.
        test_tasks: For `test` and `predict`.
        total_steps: Outer steps in the run, and the horizon of their size. Null never ends.
        tasks_per_step: Drawn anew for each step, over all ranks. Null takes all.
        adapt_steps: Environment steps for adapting to a held-out task. Null is as many as in training.
        eval_episodes: Played greedily before and after that.
        eval_max_steps: The cap on each of those episodes.
        adapted_to: The folder in which `predict` leaves the adapted policies. Null is `adapted` in the run directory.
        accept_changes: Resume, this once, although the training tasks or the files that they read have changed.
    """

    BATCH = Targets
    LATE_METRICS: tuple[str, ...] = ("train/return_first", "train/return_last")
    CHANGEABLE: tuple[str, ...] = (
        *("validation_tasks", "test_tasks", "adapt_steps", "eval_episodes", "eval_max_steps", "adapted_to"),
        "accept_changes",
    )

    def __init__(
        self,
        env: str | None = None,
        env_kwargs: dict[str, Any] | None = None,
        tasks: list[dict[str, Any]] | None = None,
        validation_tasks: list[dict[str, Any]] | None = None,
        test_tasks: list[dict[str, Any]] | None = None,
        total_steps: int | None = 100,
        tasks_per_step: int | None = None,
        adapt_steps: int | None = None,
        eval_episodes: int = 10,
        eval_max_steps: int = 5000,
        adapted_to: str | None = None,
        accept_changes: bool = False,
    ) -> None:
        super().__init__(total_steps)
        require_at_least(1, tasks_per_step=tasks_per_step, adapt_steps=adapt_steps)
        require_at_least(1, eval_episodes=eval_episodes, eval_max_steps=eval_max_steps)
        given = {"train": tasks, "validation": validation_tasks, "test": test_tasks}
        self._tasks = {split: _recipes(own or [], env, env_kwargs or {}) for split, own in given.items()}
        self.tasks_per_step = tasks_per_step
        self.adapt_steps = adapt_steps
        self.eval_episodes = eval_episodes
        self.eval_max_steps = eval_max_steps
        self.adapted_to = adapted_to
        self.accept_changes = accept_changes
        self.label = ""
        """Begins the names of returns."""
        self.env_steps = 0
        self._trained_on: list[str] = []
        self._earlier_tasks: list[str] = []
        """Those of the runs that this one comes from."""
        self._files = NamedFiles()
        self._step_results: list[tuple[int, str, list[float]]] = []

    # Tasks

    def tasks_of(self, split: str) -> dict[str, EnvRecipe]:
        if not self._tasks[split]:
            setting = "tasks" if split == "train" else f"{split}_tasks"
            raise UserError(f"{setting} is empty. List mappings such as {{env: ID, env_kwargs: {{...}}}}.")
        return self._tasks[split]

    def fingerprint(self, task: EnvRecipe) -> str:
        """Equal for two tasks that are the same, whatever they are called."""
        return json.dumps([task.id, task.kwargs, task.wrappers], sort_keys=True, default=repr)

    def _require_spaces(self, split: str) -> None:
        for name, task in self.tasks_of(split).items():
            with task.make() as env:
                require_supported(env.observation_space, env.action_space, task.id)
                if not hasattr(self, "action_space"):
                    self.observation_space, self.action_space = env.observation_space, env.action_space
                same_shape = env.observation_space.shape == self.observation_space.shape is not None
                alike = env.observation_space == self.observation_space or (same_shape and env.observation_space.shape)
                if not alike or env.action_space != self.action_space:
                    raise UserError(
                        f"The task {name} has other spaces than the first, so one policy cannot serve both."
                    )

    def prepare_data(self) -> None:
        """Make each task once, to learn the spaces and to fail early."""
        self._require_spaces(_SPLITS[self.attached.state.fn or "fit"])

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._require_spaces(_SPLITS[stage])
        tasks = self.tasks_of(_SPLITS[stage]).values()
        self._files = NamedFiles([(task.kwargs, task.wrappers) for task in tasks], self.run_dir)
        if stage == "fit":
            self.validate_only_on_request()
            self._trained_on = sorted(map(self.fingerprint, self.tasks_of("train").values()))
            if self.attached.limit_val_batches:
                self._held_out("validation")
        if "tasks" in (parent := self._starting_state()):
            self._inherit(parent)

    def _held_out(self, split: str) -> dict[str, EnvRecipe]:
        tasks = self.tasks_of(split)
        if seen := [name for name, task in tasks.items() if self.fingerprint(task) in self._trained_on]:
            raise UserError(
                f"The {split} tasks are not held out: this run trains on {', '.join(seen[:5])}. Name others."
            )
        if self.attached.state.fn != "fit":
            self._note_earlier(tasks)
        return tasks

    def _note_earlier(self, tasks: dict[str, EnvRecipe]) -> None:
        if seen := [name for name, task in tasks.items() if self.fingerprint(task) in self._earlier_tasks]:
            self._note(f"This run's parent was trained on the held-out {listed(seen)}, so their scores are too good.")

    @property
    def _learner(self) -> Adapter:
        if not isinstance(module := self.attached.lightning_module, Adapter):
            raise UserError(f"{type(self).__name__} needs a module that adapts, such as Reptile.")
        return module

    # Training

    @property
    def consumed(self) -> dict[str, int]:
        return {"env_steps": self.env_steps}

    def next_batch(self, rng: np.random.Generator) -> Targets:
        """A task's seed depends on the step alone, so any number of ranks makes the same update."""
        trainer, learner, tasks = self.attached, self._learner, list(self.tasks_of("train").items())
        shared, parts = self.shared_rng(), trainer.world_size * trainer.accumulate_grad_batches
        chosen = np.resize(shared.permutation(len(tasks)), self.tasks_per_step or len(tasks))
        seeds = shared.integers(2**63, size=len(chosen)).tolist()
        first = self.cursor % trainer.accumulate_grad_batches * trainer.world_size + trainer.global_rank
        adapted = []
        for place in range(first, len(chosen), parts):
            name, task = tasks[chosen[place]]
            policy, returns = learner.adapt(task, seeds[place])
            adapted.append(dict(policy.named_parameters()))
            self._step_results.append((place, name, returns))
        with learner.acting() as start:
            each = adapted or [dict(start.named_parameters())]
            weights = {name: torch.stack([own[name] for own in each]).mean(0) for name in each[0]}
        statistics = {}
        if (self.cursor + 1) % trainer.accumulate_grad_batches == 0:
            self.env_steps += len(chosen) * learner.adaptation.steps
            statistics = self._statistics()
        return Targets(weights, len(adapted) * parts / len(chosen), self.progress or 0.0, statistics)

    def _statistics(self) -> dict[str, float]:
        ranks, self._step_results = loop.gather_objects(self.attached, self._step_results), []
        named = [(name, returns) for _, name, returns in sorted(each for rank in ranks for each in rank) if returns]
        curves = [returns for _, returns in named]
        ends = {"first": 0, "last": -1} if curves else {}
        means = {f"{self.label}return_{end}": float(np.mean([each[at] for each in curves])) for end, at in ends.items()}
        figures = {f"train/{name}": value for name, value in {"env_steps": self.env_steps, **means}.items()}
        return figures | self._by_task({name: returns[-1] for name, returns in named})

    def _by_task(self, returns: dict[str, float]) -> dict[str, float]:
        """Metrics of the step's single tasks, from their last rollouts' returns."""
        return {}

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch

    # Held-out tasks

    def _for_each(self, split: str, work: Callable[[str, EnvRecipe, int], Any]) -> dict[str, Any]:
        trainer, tasks = self.attached, self._held_out(split)
        own = {}
        for number, (name, task) in list(enumerate(tasks.items()))[trainer.global_rank :: trainer.world_size]:
            self.announce(f"adapting to task {number + 1}/{len(tasks)}")
            own[name] = work(name, task, _SEEDS[split] + self.seed * len(tasks) + number)
        results = {name: result for rank in loop.gather_objects(trainer, own) for name, result in rank.items()}
        return {name: results[name] for name in tasks}

    def trial(self, task: EnvRecipe, seed: int) -> tuple[Policy, dict[str, float]]:
        """The adapted policy, and the figures before and after."""
        with self._learner.acting() as start:
            before = self._return_of(start, task, seed)
        policy = self._learner.adapt(task, seed, self.adapt_steps).policy
        with self._learner.acting():
            return policy, {"return_before": before, "return_mean": self._return_of(policy, task, seed)}

    def _return_of(self, policy: Policy, task: EnvRecipe, seed: int) -> float:
        def play(view: View) -> np.ndarray:
            return policy.play(*tensors_of(view, next(policy.parameters()).device)).cpu().numpy()

        seeds = range(seed * self.eval_episodes, (seed + 1) * self.eval_episodes)
        with closing(InProcess(task, self.eval_episodes)) as envs:
            return float(play_episodes(envs, play, seeds, self.eval_max_steps).results["return"].mean())

    def summary(self, trials: list[dict[str, float]]) -> dict[str, float]:
        gains = [each["return_mean"] - each["return_before"] for each in trials]
        means = {name: float(np.mean([each[name] for each in trials])) for name in trials[0]}
        spread = {"gain_stderr": float(np.std(gains, ddof=1) / len(gains) ** 0.5)} if len(gains) > 1 else {}
        return means | {"gain": float(np.mean(gains))} | spread

    def evaluate(self, split: str) -> dict[str, float]:
        trials = self._for_each(split, lambda name, task, seed: self.trial(task, seed)[1])
        by_task = {f"{figure}/{name}": value for name, own in trials.items() for figure, value in own.items()}
        return by_task | self.summary(list(trials.values()))

    def _save_adapted(self, name: str, task: EnvRecipe, seed: int) -> str:
        from selftaught.rl.archives import write_archive

        folder = self.adapted_to or (self.run_dir if self.run_dir and self.has_checkpoint else Path()) / "adapted"
        path = Path(folder).expanduser() / (re.sub(r"[^\w.=,+-]", lambda m: f"%{ord(m[0]):02X}", name) + ".zip")
        policy, figures = self.trial(task, seed)
        write_archive(policy, path)
        return f"{name}: {', '.join(f'{key} {value:.3f}' for key, value in figures.items())}; saved as {path}"

    def val_dataloader(self) -> Once:
        return Once(lambda: self.evaluate("validation"))

    def test_dataloader(self) -> Once:
        return Once(lambda: self.evaluate("test"))

    def predict_dataloader(self) -> Once:
        return Once(lambda: "\n".join(self._for_each("test", self._save_adapted).values()))

    # State

    def input_digests(self) -> dict[str, str]:
        return self._files.digests()

    def shared_state(self) -> dict[str, Any]:
        return {"env_steps": self.env_steps, "tasks": self._trained_on, "earlier_tasks": self._earlier_tasks}

    def _changed_inputs(self, state: dict[str, Any]) -> list[str]:
        return ["the training tasks"] * (state["tasks"] != self._trained_on)

    def check_shared_state(self, state: dict[str, Any]) -> None:
        if self.attached.state.fn != "fit":
            self._trained_on = state["tasks"]
        self._inherit(state)

    def _inherit(self, state: dict[str, Any]) -> None:
        self._earlier_tasks = sorted({*state.get("earlier_tasks", []), *state["tasks"]} - {*self._trained_on})
        if self.attached.state.fn == "fit":
            self._note_earlier(self._tasks["validation"] | self._tasks["test"])

    def load_shared_state(self, state: dict[str, Any]) -> None:
        self.env_steps = state["env_steps"]


def _recipes(tasks: list[dict[str, Any]], env: str | None, common: dict[str, Any]) -> dict[str, EnvRecipe]:
    recipes: dict[str, EnvRecipe] = {}
    for number, task in enumerate(tasks, start=1):
        for key in task.keys() - _TASK_KEYS:
            hint = did_you_mean(key, _TASK_KEYS) or "An environment's arguments go under env_kwargs."
            raise UserError(f"A task has no setting {key!r}. {hint}")
        kwargs, wrappers = task.get("env_kwargs") or {}, task.get("wrappers") or []
        if not isinstance(its_env := task.get("env", env), str):
            raise UserError(f"Task {number} names no environment. Give it an env, or set one for all tasks.")
        if not isinstance(kwargs, dict) or not isinstance(wrappers, list):
            raise UserError(f"In task {number}, env_kwargs must be a mapping and wrappers a list.")
        if (name := str(task.get("name", f"task-{number}"))) in recipes:
            raise UserError(f"Two tasks are named {name}.")
        recipes[name] = EnvRecipe(its_env, common | kwargs, tuple(wrappers))
    return recipes
