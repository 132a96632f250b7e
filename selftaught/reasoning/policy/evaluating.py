"""How a model answers when it is scored."""

from dataclasses import dataclass

from selftaught.errors import require_at_least


@dataclass(frozen=True)
class Evaluating:
    """The answers that are sampled to score a model, and are never trained on.

    Args:
        samples: Answers that are sampled to each prompt, for pass@k.
        temperature: The temperature of those answers. Null is that of training.
        max_new_tokens: The most tokens in an answer that is scored. Null is the limit of training.
        samples_to: The file that the answers are written to. Null is one in the run directory.
    """

    samples: int = 8
    temperature: float | None = None
    max_new_tokens: int | None = None
    samples_to: str | None = None

    def __post_init__(self) -> None:
        require_at_least(0, **{"evaluating.temperature": self.temperature})
        require_at_least(1, **{"evaluating.samples": self.samples, "evaluating.max_new_tokens": self.max_new_tokens})
