"""The settings of a round's phases."""

from dataclasses import dataclass
from typing import Literal

from selftaught.errors import require_at_least, require_fraction


@dataclass(frozen=True)
class Building:
    """What a round builds its tasks from.

    Args:
        programs: Programs that are sampled for each problem in phase 1.
        input_rounds: How often the model is asked for more inputs in phase 2.
        inputs_per_round: Inputs that are sampled for each problem each time.
    """

    programs: int = 4
    input_rounds: int = 3
    inputs_per_round: int = 5

    def __post_init__(self) -> None:
        require_at_least(0, programs=self.programs, input_rounds=self.input_rounds)
        require_at_least(1, inputs_per_round=self.inputs_per_round)


@dataclass(frozen=True)
class Measuring:
    """The phases of a round that only report.

    Args:
        samples: Samples for each problem in phase 1's report of accuracy. 0 skips that report.
        temperature: The temperature of that report and of phase 4.
        tasks: Whether phase 4 evaluates the model on the round's tasks.
    """

    samples: int = 5
    temperature: float = 0.05
    tasks: bool = True

    def __post_init__(self) -> None:
        require_at_least(0, **{"measuring.samples": self.samples, "measuring.temperature": self.temperature})


@dataclass(frozen=True)
class Grading:
    """How a round rewards answers.

    Args:
        reward: `format` is a control, which rewards any well-formed answer.
        agreement_weight: What a solution that passes the examples loses if it disagrees with the others throughout.
        partial_credit: Reward an induced program by the share of hidden pairs that it gets right.
        timeout: Seconds for one call of a program during training.
    """

    reward: Literal["correctness", "format"] = "correctness"
    agreement_weight: float = 0.5
    partial_credit: bool = False
    timeout: float = 10.0

    def __post_init__(self) -> None:
        require_fraction(agreement_weight=self.agreement_weight)
        require_at_least(0.01, timeout=self.timeout)
