"""Reward functions that runs load by name."""

import os
import random


def length(completions, **columns):
    return [len(text) / 8 for text in completions]


def digits(completions, **columns):
    return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]


def odd(completion_ids, **columns):
    return [sum(tokens) % 2 for tokens in completion_ids]


def nothing(completions, **columns):
    return [0.0] * len(completions)


def rare(completions, **columns):
    return [float(random.random() < 0.2) for _ in completions]


def only_a(kind, **columns):
    return [place % 2 * (each == "a") for place, each in enumerate(kind)]


def fragile(completions, prompts, trainer_state, **columns):
    """Fails where `BREAK` says: "sampled" or "greedy", the step, and optionally the rank."""
    here = ("sampled" if len(set(prompts)) < len(prompts) else "greedy", trainer_state.global_step)
    place = ":".join(map(str, here))
    if os.environ.get("BREAK") in (place, f"{place}:{os.environ.get('LOCAL_RANK')}"):
        raise ConnectionError("no judge")
    return length(completions)
