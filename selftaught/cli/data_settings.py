"""What a DataModule declares about its settings, applied before the parser sees them.

- `ALIASES` go to their groups, so that the later of two layers wins by whichever name each knows a setting.
- In `LISTS`, a lone mapping is an entry. The parser would take it for a class, and import it by its own rules.
- A list in the place of one of the `PATHS` holds records, in which `007` and `no` are text, as in a file of them.
"""

import re
from typing import Any

from selftaught.cli.configs import Dotted, Layer
from selftaught.errors import UserError
from selftaught.files.scalars import Spelled
from selftaught.files.yaml_files import dump_yaml, load_settings
from selftaught.run.aliases import aliases_of


def tidy_layer(layer: Layer, kind: type | None) -> None:
    data = layer.get("data")
    if not isinstance(data, dict) or not isinstance(arguments := data.get("init_args", data), dict):
        return
    for name in getattr(kind, "LISTS", ()):
        for key, lone in ((name, dict), (f"{name}+", dict | str | int)):
            if isinstance(arguments.get(key), lone):
                arguments[key] = [arguments[key]]
    for name in getattr(kind, "PATHS", ()):
        if isinstance(arguments.get(name), list):
            arguments[name] = _as_written(arguments[name])
    for alias, target in aliases_of(kind).items():
        if alias in arguments:
            group, name = target.split(".")
            if name in (held := arguments[group] if isinstance(arguments.get(group), dict) else Dotted()):
                raise UserError(f"data.{alias} is another name for data.{target}. Give it once.")
            held[name], arguments[group] = arguments.pop(alias), held


def tidy_flag(flag: str, value: str, kind: type | None) -> tuple[str, str]:
    key = flag.replace(".init_args", "").removeprefix("--data.")
    name, adds, is_list = key.removesuffix("+"), key.endswith("+"), value.lstrip().startswith("[")
    if name in getattr(kind, "LISTS", ()) and not is_list:
        if re.match(r"\s*\{\s*[\"']?(class_path|init_args)", value):
            value = f"[{value}]"
        elif adds:
            value = f"[{value}]" if value.isdecimal() else dump_yaml([value])
    elif name in getattr(kind, "PATHS", ()) and adds:
        raise UserError(f"data.{name} takes one source, so {flag} cannot add another. Join them first.")
    elif name in getattr(kind, "PATHS", ()) and re.match(r"\s*\[\s*\{", value):
        value = dump_yaml(_as_written(load_settings(value, flag)))
    return f"--data.{target}" if (target := aliases_of(kind).get(key)) else flag, value


def _as_written(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_written(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_as_written, value))
    return value.text if isinstance(value, Spelled) and value.text.lower() not in ("true", "false") else value
