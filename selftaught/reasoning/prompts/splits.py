"""Keeping validation and test prompts out of training."""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from selftaught.errors import UserError
from selftaught.reasoning.prompts.messages import SYSTEM_ROLES
from selftaught.reasoning.prompts.prompt import Prompt

_SHARE, _MOST = 0.1, 500


class Splits(NamedTuple):
    train: list[Prompt]
    val: list[Prompt]
    test: list[Prompt]


def text_of(prompt: Prompt) -> str:
    if isinstance(prompt.prompt, str):
        return prompt.prompt
    return "\n".join(f"{message['role']}: {message.get('content') or ''}" for message in prompt.prompt)


def fingerprints(prompts: Sequence[Prompt]) -> np.ndarray:
    """Of what is asked: alike for a string and a user's message, and whatever the system message or outer spaces."""

    def of(given: str | list[dict]) -> bytes:
        said = (
            [given]
            if isinstance(given, str)
            else [each.get("content") for each in given if each["role"] not in SYSTEM_ROLES]
        )
        text = "\0".join(str(each).strip() for each in said) if said else repr(given)
        return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()

    return np.frombuffer(b"".join(of(each.prompt) for each in prompts), "<i8")


def hold_out(
    prompts: list[Prompt],
    val: list[Prompt] | None,
    test: list[Prompt] | None,
    held_out: int | float | None,
    warn: Callable[[str], None],
) -> Splits:
    """A set that is None is taken from `prompts` by their text alone, so neither order nor seed changes it."""
    marks = fingerprints(prompts)
    given = [fingerprints(each or []) for each in (val, test)]
    free = ~np.isin(marks, np.concatenate(given))
    if not free.any():
        raise UserError(
            "Every one of the prompts is also in val_prompts or test_prompts, which are never trained on. "
            "Give other prompts there, or leave those settings out to have a share held out."
        )
    if not free.all():
        warn(f"{(~free).sum():,} prompts are also in val_prompts or test_prompts, and are left out of training.")
    if both := np.isin(given[1], given[0]).sum():
        warn(f"{both:,} of the test_prompts are also in val_prompts, by which the best checkpoint is chosen.")

    distinct = np.unique(marks[free])
    if None in (val, test) and held_out != 0 and 2 < len(distinct) < free.sum() / 2:
        warn(
            f"The {free.sum():,} prompts have {len(distinct):,} distinct texts, apart from system messages. "
            "Those with the same text are held out together."
        )
    count = _count(held_out, len(distinct), (val is None) + (test is None), warn)
    ends = (distinct[:count], distinct[len(distinct) - count :])
    sets = []
    for own, end in zip((val, test), ends, strict=True):
        taken = np.isin(marks, end) & (own is None)
        sets.append([prompts[place] for place in np.flatnonzero(taken)] if own is None else own)
        free &= ~taken
    return Splits([prompts[place] for place in np.flatnonzero(free)], *sets)


def _count(held_out: int | float | None, distinct: int, sets: int, warn: Callable[[str], None]) -> int:
    """Of the distinct prompts in each of the sets that are taken."""
    if held_out is None:
        if distinct <= sets:
            warn(f"With {distinct} distinct prompts, none is held out. Give val_prompts and test_prompts.")
            return 0
        return min(_MOST, max(1, int(distinct * _SHARE)))
    count = max(1, int(distinct * held_out)) if 0 < held_out < 1 else int(held_out)
    if count * sets >= distinct:
        raise UserError(f"held_out is {held_out}, which leaves none of the {distinct:,} distinct prompts to train on.")
    return count
