"""How to make an environment: its id, its arguments and its wrappers."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import gymnasium

from selftaught.errors import UserError


@dataclass(frozen=True)
class EnvRecipe:
    """A wrapper is a class path, or a mapping with `class_path` and `init_args`."""

    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[str | dict[str, Any], ...] = ()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except (gymnasium.error.Error, ImportError, AttributeError, TypeError, ValueError, KeyError) as error:
            reason = str(error).partition(" was raised from the environment creator")[0]
            raise UserError(f"Cannot make the environment {self.id}: {type(error).__name__}: {reason}") from error

    def make(self, **more: Any) -> gymnasium.Env:
        with self._explaining():
            env = gymnasium.make(self.id, **{"disable_env_checker": True} | self.kwargs | more)
            for wrapper in self.wrappers:
                spec: dict[str, Any] = wrapper if isinstance(wrapper, dict) else {"class_path": wrapper}
                path = spec["class_path"] if "." in spec["class_path"] else f"gymnasium.wrappers.{spec['class_path']}"
                env = pkgutil.resolve_name(path)(env, **spec.get("init_args", {}))
            return env

    def make_batched(self, count: int) -> gymnasium.vector.VectorEnv:
        if self.wrappers:
            raise UserError("Wrappers need single environments: set vector to in_process or subprocess.")
        with self._explaining():
            return gymnasium.make_vec(self.id, count, "vector_entry_point", **self.kwargs)

    def is_batched(self) -> bool:
        """Whether the environment has a batched form that takes these settings."""
        try:
            self.make_batched(1).close()
        except UserError:
            return False
        return True
