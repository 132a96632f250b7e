"""PEFT's LoRA layers inside a model: adding them, switching them off, merging them and writing them out.

What takes `weights` reads nothing but that state dict of the model, since the live weights may be split among ranks.
"""

import copy
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from selftaught.errors import UserError, explained, listed

log = logging.getLogger(__name__)
NAME = "default"


def add(model: Any, rank: int, alpha: float, targets: list[str] | None) -> None:
    """The adapters are float32, whatever the model's type."""
    from peft import LoraConfig, inject_adapter_in_model
    from peft.tuners.tuners_utils import cast_adapter_dtype
    from transformers.pytorch_utils import Conv1D

    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=targets or "all-linear",
        exclude_modules=None if targets else [name for name, each in model.named_modules() if _poses(each)] or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    names = [f".{name}" for name, _ in (*model.named_modules(), *model.named_parameters())]
    remedy = f"Name others in lora.targets, from {listed(kinds_of_layer(model), 20)}."
    with explained("Cannot add LoRA adapters", ValueError, remedy=remedy), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # `merged` unties them
        inject_adapter_in_model(config, model)
    cast_adapter_dtype(model, NAME)
    # PEFT takes the names that experts had before transformers stacked their weights.
    unknown = [each for each in targets or () if each in config.target_modules]
    if unknown := [each for each in unknown if not any(name.endswith(f".{each}") for name in names)]:
        log.warning("The model has no layer named %s, so those lora.targets adapt nothing.", listed(unknown))


@torch.no_grad()
def _poses(module: nn.Module) -> bool:
    """Whether a subclass of `nn.Linear` is something else, such as a router that returns its choices too."""
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return False
    try:
        output = module(module.weight.new_zeros(1, module.in_features))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return True
    return not (torch.is_tensor(output) and output.shape == (1, module.out_features))


def kinds_of_layer(model: nn.Module) -> list[str]:
    """The last names of the layers that hold a matrix."""
    matrices = (plain_name(name) for name, weight in model.named_parameters() if weight.ndim == 2)
    return sorted({name.split(".")[-2] for name in matrices if name.endswith(".weight") and not is_adapter(name)})


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def plain_name(name: str) -> str:
    """A weight's or a layer's name in the model without adapters."""
    return name.replace(".base_layer", "")


def layers(model: nn.Module) -> dict[str, Any]:
    """Each adapter's layer, by its name. One for stacked experts wraps another, if they have two weights."""
    if not hasattr(model, "peft_config"):
        return {}
    from peft.tuners.tuners_utils import BaseTunerLayer

    return {name: module for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}


def adapted_weight(layer: Any) -> str:
    """The attribute of its innermost layer that an adapter adds to."""
    return getattr(layer, "parameter_name", "weight")


@contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    for layer in (own := layers(model).values()):
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in own:
            layer.enable_adapters(True)


class _Delta(nn.Module):
    """`functional_call` lends other weights to `forward` alone."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(self) -> Tensor:
        return self.layer.get_delta_weight(NAME)


def delta(layer: nn.Module, weights: Mapping[str, Tensor]) -> Tensor:
    """What an adapter adds to its weight, in float32, if the layer held `weights`."""
    lent = {f"layer.{name}": value.float() for name, value in weights.items()}
    return torch.func.functional_call(_Delta(layer), lent, tie_weights=False)


@torch.no_grad()
def merged(model: nn.Module, weights: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]) -> dict[str, Tensor]:
    """The weights of the model without adapters that computes the same. Each sum is rounded to its type in `dtypes`.

    Tied weights are one tensor, unless an adapter has set them apart. PEFT's own merge would write into them all.
    """
    live = {name: value for name, value in model.state_dict(keep_vars=True).items() if not is_adapter(name)}
    tied: dict[int, Tensor] = {}
    result = {plain_name(name): tied.setdefault(id(value), weights[name]) for name, value in live.items()}
    for path, layer in layers(model).items():
        name = f"{plain_name(path)}.{adapted_weight(layer)}"
        total = result[name].float() + delta(
            layer, {key: weights[f"{path}.{key}"] for key, _ in layer.named_parameters()}
        )
        result[name] = total.to("cpu", dtypes.get(name, total.dtype))
    return result


def save(model: Any, weights: Mapping[str, Tensor], folder: Path, base: str, commit: str | None) -> None:
    """In the layout of `PeftModel.save_pretrained`."""
    from peft import get_peft_model_state_dict
    from safetensors.torch import save_file

    config = copy.deepcopy(model.peft_config[NAME])
    config.base_model_name_or_path, config.revision, config.inference_mode = base, commit, True
    config.save_pretrained(folder)
    own = get_peft_model_state_dict(model, dict(weights), save_embedding_layers=False)
    tensors = {f"base_model.model.{name}": value.detach().cpu().contiguous() for name, value in own.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def require_loadable(folder: Path, base: nn.Module) -> None:
    """PEFT renames some architectures' weights as it loads them, and then drops those that fit no layer."""
    import peft

    config = peft.LoraConfig.from_pretrained(folder)
    if config.target_parameters:
        log.warning(
            "The adapter covers stacked experts, which vLLM reads only with --enable-mixed-moe-lora-format and "
            "is_3d_lora_weight. A merged export needs neither."
        )
    with warnings.catch_warnings(action="ignore"):
        model = peft.PeftModel(base, config, low_cpu_mem_usage=True)
        outcome = peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(folder), "cpu"))
    if lost := listed(outcome.unexpected_keys, 1):
        raise UserError(f"PEFT would not load all of this adapter ({lost}). Export it without --adapter.")
