"""`torch.compile` around a call, so that the network keeps its class, its weights' names and its eager passes."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from selftaught.errors import UserError


def _call(network: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return network(*args, **kwargs)


@cache
def caller(compiled: bool, dynamic: bool = False) -> Callable[..., Any]:
    """A function that calls its first argument with the rest. Copies of a network share one compiled graph.

    `dynamic` is for sizes that vary. torch's default finds that out on the way, so a resumed run would meet other
    kernels than one that ran through.
    """
    if not compiled:
        return _call
    from torch._dynamo.exc import BackendCompilerFailed

    traced = torch.compile(_call, dynamic=dynamic)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return traced(*args, **kwargs)
        except BackendCompilerFailed as error:
            cause = str(error.inner_exception).partition("\n")[0]
            raise UserError(f"torch.compile failed here, so set compile to false or mend this: {cause}") from error

    return call
