"""The Trainer's arguments that Lightning would accept and then fail on, or misread."""

import math
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from selftaught.errors import UserError, require_at_least

_COUNT_OR_SHARE = (
    *("val_check_interval", "limit_train_batches", "limit_val_batches", "limit_test_batches"),
    *("limit_predict_batches", "overfit_batches"),
)
_LEAST = {
    1: ("accumulate_grad_batches", "check_val_every_n_epoch", "num_nodes"),
    0: ("gradient_clip_val", "log_every_n_steps", "reload_dataloaders_every_n_epochs", "fast_dev_run"),
    -1: ("max_steps", "max_epochs", "num_sanity_val_steps"),
}
_LIGHTNINGS_TIME = re.compile(r"\d{1,6}:\d\d:\d\d:\d\d")
_TIMES = (
    re.compile(r"(?:(\d{1,6}):)?(\d{1,6}):(\d{1,6}):(\d{1,6})"),
    re.compile(r"(\d{1,6})-(\d{1,6})(?::(\d{1,6})(?::(\d{1,6}))?)?"),  # SLURM's
)


def checked(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments`, with counts as integers and times as Lightning writes them. An impossible value is refused."""
    given = dict(arguments)
    for least, names in _LEAST.items():
        require_at_least(least, **{f"trainer.{name}": given.get(name) for name in names})
    for name in _COUNT_OR_SHARE:
        if isinstance(value := given.get(name), int | float):
            if not 0 <= value < math.inf or (value > 1 and value % 1):
                raise UserError(f"trainer.{name} is {value}; set it to a number of batches, or a share up to 1.0.")
            given[name] = int(value) if value > 1 else value
    for name in ("max_time", "val_check_interval"):
        if isinstance(given.get(name), str | dict | timedelta):
            given[name] = _time(name, given[name])
    if given.get("val_check_interval") == 0:
        raise UserError(
            "trainer.val_check_interval is 0; set it to at least 1 batch. limit_val_batches: 0 turns validation off."
        )
    for name in ("limit_train_batches", "max_epochs"):
        if given.get(name) == 0:
            raise UserError(f"trainer.{name} is 0, so nothing would be trained. Leave it unset.")
    return given


def _time(name: str, value: str | dict[str, int] | timedelta) -> str | dict[str, int] | timedelta:
    span = value
    if isinstance(value, dict):
        try:
            span = timedelta(**value)
        except (TypeError, OverflowError):
            span = ""
    elif isinstance(value, str) and (match := next(filter(None, (each.fullmatch(value) for each in _TIMES)), None)):
        days, hours, minutes, seconds = map(int, match.groups("0"))
        span = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
        if not _LIGHTNINGS_TIME.fullmatch(value):
            value = f"{span.days:02}:{span.seconds // 3600:02}:{span.seconds // 60 % 60:02}:{span.seconds % 60:02}"
    if not isinstance(span, timedelta) or span < timedelta():
        count = "a number of batches, or " * (name == "val_check_interval")
        raise UserError(
            f"trainer.{name} is {value!r}; set it to {count}a time as DD:HH:MM:SS, HH:MM:SS, D-HH:MM:SS or a mapping "
            "such as {hours: 12, minutes: 30}."
        )
    if name == "val_check_interval" and not span:
        raise UserError(f"trainer.{name} is {value}; set it to at least a second.")
    return value
