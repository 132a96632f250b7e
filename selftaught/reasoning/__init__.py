"""Reinforcement learning from verifiable rewards on code, in plain Python and PyTorch.

The names load when first used, so that scoring starts without torch.
"""

import importlib
from typing import Any

_HOMES = {
    "Batched": "policy.generation",
    "Completion": "policy.generation",
    "Generator": "policy.generation",
    "Lora": "policy.model",
    "Request": "policy.generation",
    "Sandbox": "code.sandbox",
    "TaskCounts": "selfplay.tasks",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
