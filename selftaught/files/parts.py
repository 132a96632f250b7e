"""Which part of a preparation this process does, where several share it, as the tasks of a SLURM array do."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from selftaught.errors import UserError

log = logging.getLogger(__name__)


class Part(NamedTuple):
    number: int = 0
    """From 0."""
    total: int = 1

    def __str__(self) -> str:
        return f"{self.number + 1}/{self.total}"


class PartDone(Exception):
    """This process has done its part, and what comes next needs the others'."""


WHOLE = Part()
current: ContextVar[Part] = ContextVar("part", default=WHOLE)


@contextmanager
def taking(part: Part) -> Iterator[None]:
    token = current.set(part)
    try:
        yield
    finally:
        current.reset(token)


def chosen(flag: str | None) -> Part:
    """From `--part`, or else from this task's place in its array."""
    if flag is not None:
        if not (found := re.fullmatch(r"(\d{1,6})/(\d{1,6})", flag)) or not 1 <= int(found[1]) <= int(found[2]):
            raise UserError(f"--part is {flag!r}. Give a number and a total, from 1/N to N/N, such as 3/8.")
        return Part(int(found[1]) - 1, int(found[2]))
    given = {name: os.environ.get(f"SLURM_ARRAY_TASK_{name}", "") for name in ("ID", "COUNT", "MIN", "MAX", "STEP")}
    task = {name: int(value) for name, value in given.items() if value.isdecimal()}
    if "ID" not in task:
        return WHOLE
    count, lowest, step = task.get("COUNT", 0), task.get("MIN", 0), task.get("STEP") or 1
    if not count or ("MAX" in task and task["MAX"] - lowest != (count - 1) * step):
        log.warning("The array's tasks are not evenly numbered, so this one prepares everything. Give each a --part.")
        return WHOLE
    return Part((task["ID"] - lowest) // step % count, count)
