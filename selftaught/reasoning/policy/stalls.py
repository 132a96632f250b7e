"""Why a rollout can teach nothing, and which setting to change."""

from collections.abc import Sequence

import numpy as np

from selftaught.reasoning.policy.advantages import Rewarded, differ

_MOST = 0.9


def can_teach(rollout: Sequence[Rewarded]) -> bool:
    """Whether rewards differ within some group or, with one answer to each prompt, between the groups."""
    if all(len(each.rewards) == 1 for each in rollout):
        return bool(rollout) and differ([each.rewards[0] for each in rollout])
    return any(differ(each.rewards) for each in rollout)


def likely_cause(rollout: Sequence[Rewarded], max_new_tokens: int, temperature: float) -> str:
    """For a rollout that cannot teach."""
    answers = [completion for each in rollout for completion in each.completions]
    if not answers:
        return "There was nothing to answer. Prompts that pass data.max_prompt_tokens are left out."
    rewards = [reward for each in rollout for reward in each.rewards]
    causes = [] if differ(rewards) else [f"Every answer earns {rewards[0]:g}."]
    if (cut := np.mean([each.cut_short for each in answers])) >= _MOST:
        causes.append(f"{cut:.0%} of the answers are cut short: raise data.max_new_tokens from {max_new_tokens}.")
    elif np.mean([len(each.tokens) == 1 and not each.cut_short for each in answers]) >= _MOST:
        causes.append("The model ends its answers at once. A chat model needs its prompts as messages.")
    if all(len(each.completions) > 1 and len({tuple(c.tokens) for c in each.completions}) == 1 for each in rollout):
        causes.append(
            f"The answers to a prompt are all the same: raise data.temperature from {temperature:g}, or data.top_p. "
            "If training has made them so, the prompts are mastered or model.lr is too high."
        )
    else:
        causes.append(
            "Check that the reward can tell these answers apart. If they are all wrong, raise data.samples, or give "
            "easier prompts, partial credit or a larger model. If they are all right, give harder prompts."
        )
    return " ".join(causes)
