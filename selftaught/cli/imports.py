"""Imports Lightning sooner, by putting off the parts of torchmetrics that it does not use.

`import torchmetrics` loads every metric, and with them transformers, scipy and matplotlib. Lightning needs two base
classes. So these load alone, and the package's own code runs when anything is next asked of it, as an attribute or as a
submodule. `tests/test_startup.py` fails when a release of torchmetrics no longer allows that.
"""

import gc
import importlib
import importlib.util
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

_PACKAGE, _PLOT = "torchmetrics", "torchmetrics.utilities.plot"
_BASES = {"Metric": "torchmetrics.metric", "MetricCollection": "torchmetrics.collections"}


def load_commands() -> ModuleType:
    """`cli.commands`, with torch and Lightning. A caller that has torch already keeps its process as it is."""
    if "torch" not in sys.modules and gc.isenabled():
        # Modules last for good, so the collector need walk them neither as they load, nor later, nor at the exit.
        gc.disable()
        try:
            importlib.import_module("torch")
            with _base_metrics_alone():
                importlib.import_module("selftaught.cli.commands")
                importlib.import_module("selftaught.datamodules")
        finally:
            gc.freeze()
            gc.enable()
    return importlib.import_module("selftaught.cli.commands")


@contextmanager
def _base_metrics_alone() -> Iterator[None]:
    try:
        package = _load_bases()
    except Exception:  # a release that is laid out otherwise loads in the ordinary way
        for name in [each for each in sys.modules if each.partition(".")[0] == _PACKAGE]:
            del sys.modules[name]
        yield
        return
    try:
        yield
    finally:
        if "__getattr__" in vars(package):  # whoever asks from now on gets all of it
            for name in ("__path__", *_BASES):
                delattr(package, name)


def _load_bases() -> ModuleType:
    spec = importlib.util.find_spec(_PACKAGE)
    assert spec is not None
    sys.modules[_PACKAGE] = package = importlib.util.module_from_spec(spec)
    vars(package).update(_logger=logging.getLogger(_PACKAGE))
    vars(package).update(__version__=importlib.import_module(f"{_PACKAGE}.__about__").__version__)
    # The bases take three names from the module that imports matplotlib, for their `plot` methods.
    sys.modules[_PLOT] = stand_in = ModuleType(_PLOT)
    vars(stand_in).update(_AX_TYPE=_Axes, _PLOT_OUT_TYPE=Any, plot_single_or_multi_val=_plot)
    importlib.import_module(f"{_PACKAGE}.utilities")  # first, as in the package, since it and `metric` form a cycle
    vars(package).update({name: getattr(importlib.import_module(home), name) for name, home in _BASES.items()})
    del sys.modules[_PLOT]
    _run_on_first_use(package)
    return package


def _run_on_first_use(package: Any) -> None:
    """`importlib.util.LazyLoader` would run it for any function that looks through `sys.modules`, as `inspect` does."""
    path, lock, begun = package.__path__, threading.RLock(), threading.Event()

    def whole() -> dict[str, Any]:
        with lock:
            if not begun.is_set():
                begun.set()
                package.__path__ = path
                package.__spec__.loader.exec_module(package)
                del package.__getattr__, package.__dir__
        return vars(package)

    def attribute(name: str) -> Any:
        if name not in whole():
            raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")
        return vars(package)[name]

    package.__getattr__, package.__dir__ = attribute, lambda: list(whole())


def _plot(*args: Any, **kwargs: Any) -> Any:
    return importlib.import_module(_PLOT).plot_single_or_multi_val(*args, **kwargs)


class _AxesType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, importlib.import_module(_PLOT)._AX_TYPE)


class _Axes(metaclass=_AxesType):
    """Stands for matplotlib's."""
