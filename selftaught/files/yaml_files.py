"""Reading users' YAML files, and naming the settings in them."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import yaml

from selftaught.errors import UserError
from selftaught.files import scalars
from selftaught.files.scalars import TAG
from selftaught.files.text import read_text

_VALUE_LIMIT = 100_000
_DEPTH_LIMIT = 50
_SHORT = 4096


class Blank(dict):
    """What follows a key that has nothing after it: no settings if the key names a group of them, or else null."""


yaml.SafeDumper.add_representer(Blank, lambda dumper, _: dumper.represent_scalar(TAG + "null", ""))


class _Resolver(yaml.resolver.BaseResolver):
    yaml_implicit_resolvers: ClassVar[dict] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in known if tag in (TAG + "null", TAG + "merge")]
        for first, known in yaml.SafeLoader.yaml_implicit_resolvers.items()
    } | {None: [(TAG + kind, pattern) for kind, pattern in scalars.PATTERNS.items()]}


class _Loader(_Resolver, yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        for key, _ in node.value:
            if key.tag == TAG + "bool":  # `no` and `on` are names
                key.tag = TAG + "str"
        return super().construct_mapping(node, deep)


class _FastComposer(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    yaml_implicit_resolvers = _Resolver.yaml_implicit_resolvers


class _SettingsLoader(_Loader):
    pass


class _TextLoader(_Loader):
    pass


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either we or YAML 1.1 would not read as text."""


for _kind, _pattern in scalars.PATTERNS.items():
    _Loader.add_constructor(TAG + _kind, lambda _, node: scalars.meaning(node.value))
    _TextLoader.add_constructor(TAG + _kind, lambda _, node: node.value)
    _Dumper.add_implicit_resolver(TAG + _kind, _pattern, None)
_SettingsLoader.add_constructor(TAG + "null", lambda _, node: None if node.value else Blank())


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_yaml(path: Path, as_text: bool = False) -> Any:
    """Numbers and truth values may be `scalars.Spelled`. `as_text` keeps them as text."""
    return _load(read_text(path), str(path), _TextLoader if as_text else _Loader)


def load_settings(text: str, origin: str) -> Any:
    """As `read_yaml`, but a key with nothing after it has a `Blank`."""
    return _load(text, origin, _SettingsLoader)


def _load(text: str, origin: str, loader: type[_Loader]) -> Any:
    try:
        documents = [node for node in _composed(text) if node.value != "" or node.tag != TAG + "null"]
        if len(documents) > 1:
            line = documents[1].start_mark.line + 1
            raise UserError(f"{origin}, line {line}: a second YAML document. Remove the ---, or make it another file.")
        for root in documents:
            _check_size(root, origin)
            require_distinct_keys(root, origin)
            return loader("").construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " The file holds no-break spaces; replace them with plain ones." * ("\xa0" in text)
        raise UserError(f"{origin}, line {line}: invalid YAML ({error.problem}).{hint}") from error
    except UserError:
        raise
    except (yaml.YAMLError, RecursionError, TypeError, ValueError, AttributeError) as error:  # the last, from tags
        raise UserError(f"{origin} is not valid YAML, or is nested too deeply.") from error
    return None


def _composed(text: str) -> list[yaml.Node]:
    """libyaml is ten times as fast, but says less of a mistake, and has no limit on depth."""
    if len(text) < _SHORT:
        with suppress(yaml.YAMLError, UnicodeError):
            return list(yaml.compose_all(text, _FastComposer))
    return list(yaml.compose_all(text, _Loader))


def _inside(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [value for _, value in node.value]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _check_size(root: yaml.Node, origin: str) -> None:
    """YAML's aliases let a short file stand for a vast or endless one."""
    pending, room = [(root, 0)], _VALUE_LIMIT
    while pending:
        node, depth = pending.pop()
        if depth > _DEPTH_LIMIT or (room := room - len(inside := _inside(node))) < 0:
            raise UserError(f"{origin} is too large: the limits are {_VALUE_LIMIT:,} values and {_DEPTH_LIMIT} levels.")
        pending += [(each, depth + 1) for each in inside]


def require_distinct_keys(root: yaml.Node, origin: str) -> None:
    """Refuse a key that a mapping has twice, and a setting that is given in two ways, of which one would be lost."""
    given: dict[str, yaml.Node] = {}
    nulls: dict[str, yaml.Node] = {}
    for name, key, value in _leaves(root, "", origin):
        if name in given:
            raise _twice(origin, name, given[name], key)
        given[name] = key
        if value.tag == TAG + "null":
            nulls[name] = key
    for name, key in given.items() if nulls else ():
        while name := name.rpartition(".")[0]:
            if name in nulls:
                raise _twice(origin, name, nulls[name], key)


def _leaves(node: yaml.Node, name: str, origin: str) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    """Each setting's name on the command line, with its key and its value. What `<<` brings in may be overruled."""
    if isinstance(node, yaml.SequenceNode):
        for place, item in enumerate(node.value):
            yield from _leaves(item, f"{name}[{place}]", origin)
    seen: dict[Any, yaml.Node] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if key.tag == TAG + "merge":
            require_distinct_keys(value, origin)
        elif isinstance(key, yaml.ScalarNode):
            parts = [part for part in key.value.split(".") if part not in ("init_args", "class_path")]
            inner = ".".join([name, *parts] if name else parts)
            for form in {
                key.value,
                scalars.meaning(key.value) if key.tag in (TAG + "int", TAG + "float") else key.value,
            }:
                if form in seen:
                    raise _twice(origin, f"{name}.{key.value}".lstrip("."), seen[form], key)
                seen[form] = key
            if not isinstance(value, yaml.MappingNode) and value.value != "" and key.value != "init_args":
                yield inner, key, value
            yield from _leaves(value, inner, origin)


def _twice(origin: str, name: str, *keys: yaml.Node) -> UserError:
    first, second = sorted(key.start_mark.line + 1 for key in keys)
    where = f"line {first}" if first == second else f"lines {first} and {second}"
    return UserError(f"{origin}, {where}: the key {name} is a duplicate, and one would be lost. Give it once.")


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
