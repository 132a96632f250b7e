"""Digests of what users give to a DataModule, for `Experience.input_digests`."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

_BYTE_LIMIT, _ITEM_LIMIT, _DEPTH_LIMIT = 2**28, 2**14, 8
"""Of a larger array or list, evenly spaced rows stand for all."""


def of_dataset(source: Any) -> str | None:
    """Of the arrays and lists that hold its examples, or None if it has none. It never calls `__getitem__`."""
    if not (columns := _columns(source)):
        return None
    running = hashlib.blake2b(digest_size=16)
    for part in _bytes(columns, 0):
        running.update(part)
    return running.hexdigest()


def _columns(source: Any) -> list[Any]:
    if isinstance(source, TensorDataset):
        return list(source.tensors)
    if isinstance(source, Subset):
        return [np.asarray(source.indices), *_columns(source.dataset)]
    if isinstance(source, ConcatDataset):
        return [column for each in source.datasets for column in _columns(each)]
    kinds = torch.Tensor | np.ndarray | list | tuple
    held = [source] if isinstance(source, kinds) else list(getattr(source, "__dict__", {}).values())
    return [
        each for each in held if isinstance(each, kinds) and getattr(each, "ndim", 1) > 0 and len(each) == len(source)
    ]


def _bytes(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        rows = value.detach().reshape(1) if not value.ndim else value.detach()[:: 1 + value.nbytes // _BYTE_LIMIT]
        yield rows.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield np.atleast_1d(value)[:: 1 + value.nbytes // _BYTE_LIMIT].tobytes()
    elif isinstance(value, Mapping | list | tuple | np.ndarray) and depth < _DEPTH_LIMIT:
        items = list(value.items()) if isinstance(value, Mapping) else value
        for each in items[:: 1 + len(items) // _ITEM_LIMIT]:
            yield from _bytes(each, depth + 1)
    elif isinstance(value, str) and os.path.isabs(value):  # the files may move
        yield ascii(os.path.basename(value)).encode()
    elif isinstance(value, str | bytes | int | float | np.generic):
        yield ascii(value.item() if isinstance(value, np.generic) else value).encode()


class NamedFiles:
    """The files that an environment's arguments name. One that changes during the run is its output, not an input."""

    def __init__(self, *arguments: Any) -> None:
        self._found = {}
        for name in (each for each in _texts(arguments) if os.path.isfile(each) and os.access(each, os.R_OK)):
            with Path(name).open("rb") as file:
                self._found[name] = (_stamp(name), hashlib.file_digest(file, "sha256").hexdigest()[:32])

    def digests(self) -> dict[str, str]:
        return {name: digest for name, (stamp, digest) in self._found.items() if _stamp(name) == stamp}


def _stamp(name: str) -> tuple[int, int] | None:
    return (os.stat(name).st_size, os.stat(name).st_mtime_ns) if os.path.isfile(name) else None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.path.expanduser(value)
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)
