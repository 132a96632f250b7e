"""Prompts from a file, a data set, a list or a function."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from selftaught.errors import UserError, listed
from selftaught.files.class_paths import resolve
from selftaught.files.records import Broken, read_parquet, read_records
from selftaught.reasoning.prompts.prompt import Prompt


def read_prompts(source: Any, what: str, seed: int, count: int | None = None) -> list[Prompt]:
    """The first `count` prompts of `source`, which the setting `what` names."""
    if isinstance(source, str | Path) and Path(source).is_file():
        source = (read_parquet if Path(source).suffix == ".parquet" else read_records)(Path(source))
        source = (each if isinstance(each, Broken) else each.value for each in source)
    elif isinstance(source, str):
        source = resolve(source)
    prompts = []
    for number, value in enumerate(islice(source() if callable(source) else source, count), start=1):
        if isinstance(value, Broken):
            raise UserError(f"{what}, line {value.line}: {value.reason}.")
        columns = dict(value) if isinstance(value, Mapping) else {"prompt": value}
        if "prompt" not in columns:
            raise UserError(f"{what} has no field `prompt`, only: {listed(columns)}.")
        prompts.append(Prompt(str(number), columns.pop("prompt"), columns))
    return prompts


def digest_of(prompts: Iterable[Prompt]) -> str:
    return hashlib.sha256(json.dumps(list(prompts), sort_keys=True, default=str).encode()).hexdigest()
