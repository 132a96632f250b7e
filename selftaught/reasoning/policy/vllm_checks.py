"""Whether a vLLM server has our model, with its current weights, and room for our requests."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from selftaught.errors import DivergenceError
from selftaught.reasoning.policy.generation import Completion, Request
from selftaught.reasoning.policy.host import Host
from selftaught.reasoning.policy.model import Policy
from selftaught.reasoning.policy.vllm_server import Card, Fault, Server

FIRST_LIMIT, LARGEST_LIMIT = 0.1, 0.2
_TEMPERATURE, _SAMPLES, _TOKENS, _PROMPT_TOKENS = 1.3, 4, 16, 256


class Probe(NamedTuple):
    """A few of the server's samples, for the trainer to score."""

    prompt: list[int]
    answers: list[Completion]

    @classmethod
    def sample(cls, server: Server, policy: Policy, model: str, requests: Sequence[Request], card: Card) -> "Probe":
        """After a real prompt, where training moves the model most, and on past end tokens, which are too certain."""
        room = min(each for each in (card.context, policy.context, _PROMPT_TOKENS + _TOKENS) if each)
        prompt = list(min((each.prompt for each in requests), key=len)[: max(1, room - _TOKENS)])
        request = Request(prompt, _SAMPLES, min(_TOKENS, room - len(prompt)), _TEMPERATURE, (), 0)
        found: dict[int, list[Completion]] = {}
        server.sample(policy, model, {0: request}, found.__setitem__, ends=False)
        return cls(prompt, found[0])

    def gap(self, policy: Policy, host: Host, temperature: float = _TEMPERATURE) -> float:
        """The first rank's, so that all decide alike."""
        gap, theirs = math.nan, torch.tensor([value for each in self.answers for value in each.log_probs])
        with host.passes():
            if host.rank == 0:
                ours = policy([(self.prompt, [each.tokens for each in self.answers])], temperature).log_probs
                gap = float((ours.cpu() - theirs).abs().mean())
        if not math.isfinite(gap := host.gather(gap)[0]):
            raise DivergenceError("The model's logits are not finite. A lower learning rate often helps.")
        return gap

    def require_agreement(self, policy: Policy, host: Host, limit: float) -> float:
        """The check at the start. Returns the gap."""
        if (gap := self.gap(policy, host)) > 2 * self.gap(policy, host, 1.0):
            remedy = "Start it with --logprobs-mode processed_logprobs."
            raise Fault(f"leaves the temperature out of its log-probabilities. {remedy}", lasting=True)
        if gap > limit:
            raise Fault(
                f"gives log-probabilities that are {gap:.2g} away from ours, and the limit is {limit:.2g}. Start it "
                "with our model and revision or, if it only rounds more coarsely, raise generator.max_gap.",
                lasting=True,
            )
        return gap


def require_room(requests: Sequence[Request], card: Card) -> None:
    needed = max(len(each.prompt) + each.max_new_tokens for each in requests)
    if card.context is not None and needed > card.context:
        raise Fault(
            f"takes {card.context} tokens, and a prompt with its answer may need {needed}. Start it with a larger "
            "--max-model-len, or lower max_prompt_tokens and max_new_tokens.",
            lasting=True,
        )


def other_name(policy: Policy, cards: list[Card]) -> str:
    """A sentence, if the server calls its model otherwise. A folder may have moved, so its last part counts."""
    names = {Path(str(name)).name for card in cards if not card.is_adapter for name in (card.name, card.path)}
    if not names.isdisjoint({Path(ours := policy.base.name).name, Path(ours).resolve().name}):
        return ""
    return f" It serves {cards[0].path}, and we train {ours}. If they are one model, say so with --served-model-name."
