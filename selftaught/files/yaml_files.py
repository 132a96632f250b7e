"""Reading users' YAML files, and naming the settings in them."""

from pathlib import Path
from typing import Any

import yaml

from selftaught.errors import UserError
from selftaught.files.text import read_text

_VALUE_LIMIT = 100_000
_DEPTH_LIMIT = 50


class _TextLoader(yaml.SafeLoader):
    pass


for _kind in ("int", "float", "bool", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def read_yaml(path: Path, as_text: bool = False) -> Any:
    """`as_text` keeps values as they were typed, where YAML would make 8 of `010` and True of `on`."""
    text = read_text(path)
    try:
        content = yaml.load(text, _TextLoader if as_text else yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " The file holds no-break spaces; replace them with plain ones." * ("\xa0" in text)
        raise UserError(f"{path}, line {line}: invalid YAML ({error.problem}).{hint}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML, or is nested too deeply.") from error
    _check_size(content, path)
    return content


def _check_size(content: Any, path: Path) -> None:
    """YAML's aliases let a short file stand for a vast or endless one."""
    pending = [(content, 0)]
    for _ in range(_VALUE_LIMIT):
        if not pending:
            return
        value, depth = pending.pop()
        if depth > _DEPTH_LIMIT:
            break
        if isinstance(value, dict | list):
            pending += [(each, depth + 1) for each in (value.values() if isinstance(value, dict) else value)]
    raise UserError(f"{path} is too large: the limits are {_VALUE_LIMIT:,} values and {_DEPTH_LIMIT} levels.")


def flatten(value: Any, key: str = "", arguments: bool = False) -> dict[str, Any]:
    """Settings under the names that the command line knows them by."""
    # A mapping that is a setting's value, such as env_kwargs, is compared whole.
    if not isinstance(value, dict) or ("." in key and "class_path" not in value and not arguments):
        return {key: value}
    flat: dict[str, Any] = {}
    for name, inner in value.items():
        inner_key = key if name in ("init_args", "class_path") else f"{key}.{name}".lstrip(".")
        flat |= flatten(inner, inner_key, name == "init_args")
    return flat
