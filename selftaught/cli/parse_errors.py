"""Boils jsonargparse's nested report of a bad setting down to its name and its fault."""

import difflib
import inspect
import pkgutil
import re

from jsonargparse import ArgumentParser

_SCAFFOLDING = re.compile(
    r"Parser key|Does not validate against|Subtypes:|Errors:|Problem with given class_path|Given value"
    r"|Expected a <class 'NoneType'>"
)
_UNKNOWN = re.compile(
    r"(?:Option|Key) '([^']+)' is not (?:accepted|expected)|[Uu]nrecognized arguments: (?:--)?([^\s=]+)"
)


def explain(message: str, parser: ArgumentParser) -> str:
    path = re.findall(r'Parser key "([^"]+)"', message)
    if unknown := _UNKNOWN.search(message):
        name = unknown[1] or unknown[2]
        nearest = difflib.get_close_matches(name, _known_names(message, parser), n=1)
        hint = f"Did you mean {'.'.join([*path, nearest[0]])}?" if nearest else "`selftaught fit --help` lists them."
        return f"There is no setting {'.'.join([*path, name])}. {hint}"
    lines = (line.strip().removeprefix("- ") for line in message.splitlines())
    faults = "; ".join(dict.fromkeys(line for line in lines if line and not _SCAFFOLDING.match(line)))
    faults = re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", faults)
    return f"{'.'.join(path)}: {faults}" if path else faults


def _known_names(message: str, parser: ArgumentParser) -> list[str]:
    if classes := re.findall(r"class_path '([\w.]+)'", message):
        return list(inspect.signature(pkgutil.resolve_name(classes[-1])).parameters)
    return list(parser.get_defaults().keys())
