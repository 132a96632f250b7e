"""What PPO asks of a network, and the usual one, whose layers have Stable-Baselines3's names."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from gymnasium import Space, spaces
from torch import nn

from selftaught.errors import require_at_least
from selftaught.files.class_paths import Recorded
from selftaught.machine.cpu import Linear
from selftaught.rl.spaces import Tensors, is_image, leaves_of, outputs_for

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
_TOWERS = ("policy_net", "value_net")


class Network(nn.Module, ABC):
    """For Box actions, it also has a parameter `log_std`."""

    reads_exact_observations = False
    """Whether normalised observations would be meaningless to it."""

    @abstractmethod
    def forward(self, observations: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits or means, [batch, outputs], and values, [batch]."""

    def playing(self, observations: Tensors) -> torch.Tensor:
        """The outputs whose mode is played outside training. A network that searches does so here."""
        return self(observations)[0]


class Architecture(Recorded, ABC):
    """A network's settings. The network is built once the environment's spaces are known."""

    CHANGEABLE: ClassVar[tuple[str, ...]] = ("dropout",)
    """Settings that may differ from those that the weights were trained with, as `init_from` would otherwise refuse."""

    def __init__(self) -> None:
        super().__init__()

    @abstractmethod
    def build(self, observations: Space, actions: Space) -> Network: ...


@dataclass
class MLP(Architecture):
    """Separate multilayer perceptrons for the actor and the critic, as in Stable-Baselines3's `MlpPolicy`.

    Args:
        hidden: The widths of the hidden layers.
        activation: Between the layers.
    """

    hidden: tuple[int, ...] = (64, 64)
    activation: Literal["tanh", "relu"] = "tanh"

    def __post_init__(self) -> None:
        require_at_least(1, hidden=min(self.hidden, default=1))

    def build(self, observations: Space, actions: Space) -> "ActorCritic":
        width = spaces.flatdim(observations)
        return ActorCritic(Flatten(observations), width, self.hidden, ACTIVATIONS[self.activation], actions)


def dense(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    return nn.Sequential(*(layer for a, b in pairwise(widths) for layer in (Linear(a, b, bias=True), activation())))


def initialise(module: nn.Module, gain: float) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


class Flatten(nn.Module):
    """Any supported observation as one vector: choices one-hot, and images from 0 to 1."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.leaves = leaves_of(space)
        self.images = {key for key, leaf in self.leaves.items() if is_image(leaf)}

    def forward(self, observations: Tensors) -> torch.Tensor:
        parts = []
        for key, leaf in self.leaves.items():
            x = observations[key] if isinstance(observations, dict) else observations
            if isinstance(leaf, spaces.Discrete):
                x = F.one_hot(x.long() - int(leaf.start), int(leaf.n))
            parts.append((x / 255 if key in self.images else x).reshape(len(x), -1))
        return parts[0] if len(parts) == 1 else torch.cat([part.float() for part in parts], dim=1)


class ActorCritic(Network):
    def __init__(
        self, extractor: nn.Module, width: int, hidden: Sequence[int], activation: type[nn.Module], actions: Space
    ) -> None:
        super().__init__()
        widths = [width, *hidden]
        self.features_extractor = extractor
        self.mlp_extractor = nn.ModuleDict({name: dense(*widths, activation=activation) for name in _TOWERS})
        self.action_net = Linear(widths[-1], outputs_for(actions), True)
        self.value_net = Linear(widths[-1], 1, True)
        if isinstance(actions, spaces.Box):
            self.log_std = nn.Parameter(torch.zeros(outputs_for(actions)))
        initialise(self, 2**0.5)
        initialise(self.action_net, 0.01)
        initialise(self.value_net, 1.0)

    def forward(self, observations: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        features, towers = self.features_extractor(observations).to(self.value_net.weight.dtype), self.mlp_extractor
        return self.action_net(towers["policy_net"](features)), self.value_net(towers["value_net"](features))[:, 0]
