"""Checkpoints a sampler, with whatever its subclass holds and does not save. What cannot be kept is reported."""

import hashlib
import inspect
import logging
import pickle
from typing import Any

from selftaught.errors import UserError, listed
from selftaught.sampling.base import Sampler, names_of
from selftaught.sampling.columns import FEW
from selftaught.sampling.packing import Unpackable, pack, unpack

_OWN = "sampler_attributes"
_UNSETTLING = ("sampler.probe_tokens", "sampler.probe_examples", "sampler.start_from")
_COUNTS = ("steps", "rows", "losses")

log = logging.getLogger(__name__)


class Keeper:
    """Made right after the sampler's `start`, so that it can tell settings from what has changed since."""

    def __init__(self, sampler: Sampler, reports: bool) -> None:
        self._sampler, self._name = sampler, type(sampler).__name__
        self._reported: set[str] | None = set() if reports else None
        classes = [kind for kind in type(sampler).__mro__ if issubclass(kind, Sampler)]
        self._accounted = {name for kind in classes for name in vars(kind).get("_ACCOUNTED", ())}
        self._settings = {name for kind in classes for name in inspect.signature(kind.__init__).parameters}
        self._is_ours = _is_ours(type(sampler))
        self._saves_itself = not _is_ours(type(sampler).state_dict)
        self._at_start = {name: _digest(value) for name, value in self._attributes(_COUNTS).items()}

    def _attributes(self, saved: Any) -> dict[str, Any]:
        """Those that none of our classes takes care of, given the keys of the sampler's own `state_dict`."""
        if self._is_ours:
            return {}
        held = object.__getstate__(self._sampler)
        found: Any = (held[0] or {}) | held[1] if isinstance(held, tuple) else held  # a pair, where there are slots
        skipped = self._accounted | {name for name in _COUNTS if name in saved}
        return {name: value for name, value in found.items() if name not in skipped and not inspect.isroutine(value)}

    def _is_setting(self, name: str, value: Any) -> bool:
        return name.lstrip("_") in self._settings and self._at_start.get(name, "") == _digest(value)

    def state(self) -> dict[str, Any]:
        """Entries for the DataModule's shared state."""
        state = self._sampler.state_dict()
        if self._is_ours:
            return {"sampler": state}
        kept, unkept = {}, {}
        for name, value in self._attributes(state).items():
            try:
                if not self._is_setting(name, value):
                    kept[name] = pack(value)
            except (Unpackable, RecursionError):
                unkept[name] = _digest(value)
        if not self._saves_itself:
            changed = [name for name, digest in unkept.items() if digest is None or digest != self._at_start.get(name)]
            self._report(changed, "cannot be saved as tensors and primitives")
        own = {"topics": _identity(self._sampler), "kept": kept, "unkept": unkept}
        try:
            return {"sampler": pack(state), _OWN: own}
        except Unpackable as error:
            raise UserError(
                f"{self._name}.state_dict() holds a {error}, which a checkpoint cannot. "
                "Return tensors, arrays and primitives."
            ) from None

    def load(self, shared: dict[str, Any]) -> None:
        sampler, own = self._sampler, shared.get(_OWN)
        same_topics = own is not None and own["topics"] in (_identity(sampler), names_of(sampler))
        if own is not None and same_topics:
            for name, value in own["kept"].items():
                setattr(sampler, name, unpack(value))
        sampler.load_state_dict(shared["sampler"] if self._is_ours else unpack(shared["sampler"]))
        held = self._attributes(_COUNTS)
        if own is None:
            lost = [name for name, value in held.items() if not (self._saves_itself or self._is_setting(name, value))]
            self._report(lost, "is not in this checkpoint")
            return
        if not same_topics:
            lost = [
                name
                for name, value in own["kept"].items()
                if _digest(unpack(value)) != _digest(getattr(sampler, name, None))
            ]
            self._report(lost, "was saved for other topics")
        lost = [name for name, digest in own["unkept"].items() if name not in held or digest != _digest(held[name])]
        self._report(lost, "did not come back from the checkpoint")

    def carry_over(self, shared: dict[str, Any], changed: list[str]) -> bool:
        """Load what still holds under the `changed` settings. Was that all of the sampler's state?"""
        sampler, state = self._sampler, unpack(shared["sampler"])
        # Attributes that the constructor derived from the earlier settings would undo the change.
        if (self._is_ours or self._saves_itself) and all(map(_keeps_state, changed)):
            sampler.load_state_dict(state)
            return True
        sampler.begin_run()
        if all(name in state for name in _COUNTS):
            Sampler.load_state_dict(sampler, state)
        return False

    def _report(self, names: list[str], fate: str) -> None:
        if self._reported is not None and (new := [name for name in names if name + fate not in self._reported]):
            self._reported.update(name + fate for name in new)
            log.warning(
                "%s's state in %s %s, so a resumed run may differ from an uninterrupted one. "
                "Keep it in the sampler's state_dict and load_state_dict.",
                *(self._name, listed(new), fate),
            )


def _identity(sampler: Sampler) -> list[str] | str:
    """What tells its topics from others."""
    names = names_of(sampler)
    return names if len(names) <= FEW else hashlib.sha256(ascii(names).encode()).hexdigest()


def _keeps_state(setting: str) -> bool:
    """Probes of another size, or on other data, cannot be compared with the earlier ones."""
    return setting.startswith("sampler.") and setting not in _UNSETTLING


def _is_ours(thing: Any) -> bool:
    return str(thing.__module__).startswith("selftaught.")


def _digest(value: Any) -> str | None:
    try:
        return hashlib.sha256(pickle.dumps(value)).hexdigest()
    except Exception:  # an object's own pickling may raise anything
        return None
