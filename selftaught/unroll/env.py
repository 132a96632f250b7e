"""`selftaught/LoopUnroll-v0`: an episode gives each hot loop of a program a factor, and earns the speed-up."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from selftaught.errors import UserError, did_you_mean
from selftaught.unroll.builder import MissingHeaderError
from selftaught.unroll.features import BOUND, SIZE
from selftaught.unroll.program_files import BUNDLED, SPLITS, Program, program_of, read_programs
from selftaught.unroll.settings import Settings
from selftaught.unroll.source import FACTORS
from selftaught.unroll.store import digest_of
from selftaught.unroll.subject import Choice, NoLoopsError, Subject, subject_of

OBSERVATIONS = spaces.Box(-BOUND, BOUND, (SIZE,), np.float32)
ACTIONS = spaces.Discrete(len(FACTORS))
log = logging.getLogger(__name__)


def subjects_of(
    programs: Sequence[Program], settings: Settings, report: Callable[[float], None] = lambda share: None
) -> list[Subject]:
    """A program with no loop to tune, or a bundled one without its library, is named and left out if others remain."""
    subjects, reasons = [], []
    for number, program in enumerate(programs):
        report(number / len(programs))
        try:
            subjects.append(subject_of(program, settings))
        except NoLoopsError as error:
            reasons.append(str(error))
        except MissingHeaderError:
            if not program.source.is_relative_to(BUNDLED):
                raise
            reasons.append(f"{program.name} needs a library's header: apt install libstb-dev libxxhash-dev")
    if not subjects:
        raise NoLoopsError("\n".join(reasons))
    for reason in reasons:
        log.warning("Left out: %s", reason)
    return subjects


def digests_of(subjects: Sequence[Subject]) -> dict[str, str]:
    """The lists show an input that has come or gone, which no other digest would."""
    digests = {"the list of programs": digest_of([subject.program.name for subject in subjects])}
    for subject in subjects:
        own = subject.inputs | {"list of files": digest_of(sorted(subject.inputs))}
        digests |= {f"{subject.program.name}'s {what}": digest for what, digest in own.items()}
    return digests


class LoopUnroll(gymnasium.Env):
    """The last step's reward is the logarithm of the speed-up over -O3, or zero within the noise floor.

    Args:
        programs: A C file, a folder or a manifest; one program as a manifest would describe it; or None, for the
            bundled ones.
        split: `train`, `validation` or `test`.
        reward_scale: Multiplies the reward, which is otherwise small beside a new critic's errors.
        settings: `compiler`, `arch`, `cpu`, `runner`, `reward`, `max_loops`, `pairs`, `timeout`, `size_penalty` and
            `store`, as for `UnrollTasks`.
    """

    def __init__(
        self,
        programs: str | Path | Mapping[str, Any] | Subject | None = None,
        split: str = "train",
        reward_scale: float = 1.0,
        **settings: Any,
    ) -> None:
        self.observation_space, self.action_space = OBSERVATIONS, ACTIONS
        self.reward_scale = reward_scale
        if split not in SPLITS:
            raise UserError(f"split is {split!r}; set it to one of {', '.join(SPLITS)}.")
        if isinstance(programs, Subject):
            self.subjects = [programs]
        elif (
            listed := [program_of(programs, Path())]
            if isinstance(programs, Mapping)
            else read_programs(programs)[split]
        ):
            self.subjects = subjects_of(listed, Settings(**settings))
            if self.subjects[0].settings.modelled:
                log.info("Rewards and returns are modelled by llvm-mca, not timed.")
        else:
            raise UserError(f"{programs} has no program in the {split} split.")
        self._names = [subject.program.name for subject in self.subjects]
        self._number = 0
        self._choice: list[int] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        """A random program, or `options={"program": name}`."""
        super().reset(seed=seed)
        if (name := (options or {}).get("program")) is not None and name not in self._names:
            raise UserError(f"This split has no program {name!r}. {did_you_mean(name, self._names)}".rstrip())
        self._number = int(self.np_random.integers(len(self._names))) if name is None else self._names.index(name)
        self._choice = []
        return self.subjects[self._number].observations[0].copy(), {"program": self._names[self._number]}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        subject = self.subjects[self._number]
        if not 0 <= action < len(FACTORS) or len(self._choice) == len(subject.loops):
            raise ValueError(f"Actions run from 0 to {len(FACTORS) - 1}, and an episode that has ended needs a reset.")
        self._choice.append(int(action))
        if len(self._choice) < len(subject.loops):
            return subject.observations[len(self._choice)].copy(), 0.0, False, False, {}
        choice = tuple(self._choice)
        reward = self.reward_scale * self.reward_of(subject, choice)
        gain, failure = subject.measure(choice)
        loops = [
            {"place": subject.place(loop), "requested": FACTORS[action], **effect._asdict()}
            for loop, action, effect in zip(subject.loops, choice, subject.build(choice).effects, strict=True)
        ]
        info = {
            f"{subject.settings.label}speedup": math.exp(gain),
            "failed": bool(failure),
            "failure": failure,
            "loops": loops,
        }
        return np.zeros_like(subject.observations[0]), reward, True, False, info

    def reward_of(self, subject: Subject, choice: Choice) -> float:
        return subject.reward(choice)

    def input_digests(self) -> dict[str, str]:
        return digests_of(self.subjects)

    def state_dict(self) -> dict[str, Any]:
        return {"program": self._names[self._number], "choice": list(self._choice)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset(options={"program": state["program"]})
        self._choice = list(state["choice"])
