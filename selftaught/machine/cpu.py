"""Remedies for slow training on a CPU. None touches a run on an accelerator."""

import ctypes
import os
import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from selftaught.machine.hardware import cpu_info

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_LARGE = 8192
_IMAGES = 16  # on one thread, torch hands a 1×1 convolution to oneDNN only from this batch size


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the kernel, only to fault them in again at the next step."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


_AMD = "AuthenticAMD" in cpu_info()
MKL_IS_SLOW = _AMD and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
"""On AMD processors with AVX-512, MKL multiplies matrices at half the speed of oneDNN."""


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear`, by way of oneDNN's convolution where that is faster."""
    if not MKL_IS_SLOW or weight.numel() < _LARGE:
        return F.linear(x, weight, bias)
    rows = x.numel() // x.shape[-1]
    if rows < 512 or rows % _IMAGES or not x.is_cpu or weight.dtype != torch.float32:
        return F.linear(x, weight, bias)
    images = x.reshape(_IMAGES, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    return F.conv2d(images, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class Linear(nn.Linear):
    """A linear layer, by default without bias, that multiplies through `linear`."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight, self.bias)


def _product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T` by the oneDNN kernel that `torch.compile` uses, which takes any number of rows."""
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        return _product(x, weight)

    @staticmethod
    def backward(context: Any, slope: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        x, weight = context.saved_tensors
        of_x = _product(slope, weight.T) if context.needs_input_grad[0] else None
        if x is None:
            return of_x, None
        return of_x, _product(slope.reshape(-1, len(weight)).T, x.reshape(-1, x.shape[-1]).contiguous().T)


class _SamplingLinear(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        plain = x.is_cpu and x.dtype == self.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if MKL_IS_SLOW and plain and x.numel() and self.weight.numel() >= _LARGE and not torch.compiler.is_compiling():
            product = _Product.apply(x, self.weight) if torch.is_grad_enabled() else _product(x, self.weight)
            return product if self.bias is None else product + self.bias
        if torch.is_grad_enabled() or not x.is_cpu or self.bias is not None or x.numel() > 256 * self.in_features:
            return linear(x, self.weight, self.bias)
        # For the few rows of a sampling step, MKL is up to twice as fast with the weights on the left.
        return (self.weight @ x.reshape(-1, self.in_features).T).T.contiguous().view(*x.shape[:-1], -1)


def speed_up_linear_layers(model: nn.Module) -> None:
    """Give another library's model the faster products for AMD processors. Its weights and their names stay."""
    for module in model.modules():
        if _AMD and type(module) is nn.Linear:
            module.__class__ = _SamplingLinear
