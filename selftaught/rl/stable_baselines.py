"""Stable-Baselines3's and sb3-contrib's policies as networks."""

import pkgutil
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from selftaught.errors import UserError
from selftaught.files.class_paths import is_unstored, path_of
from selftaught.rl.networks import Architecture, Network
from selftaught.rl.spaces import Tensors, is_image, leaves_of


@dataclass
class StableBaselines(Architecture):
    """An actor-critic policy of Stable-Baselines3 or sb3-contrib.

    Args:
        policy: `MlpPolicy`, `CnnPolicy`, `MultiInputPolicy`, or a class path.
        policy_kwargs: As in Stable-Baselines3. `activation_fn` and keys that end in `_class` take class paths too.
    """

    policy: str = "MlpPolicy"
    policy_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """A checkpoint can hold a class only as its path."""
        given = self.policy_kwargs.items()
        paths = {key: path_of(value) for key, value in given if _takes_path(key) and isinstance(value, type)}
        self.policy_kwargs = self.policy_kwargs | {key: path for key, path in paths.items() if not is_unstored(path)}

    def resolved_kwargs(self) -> dict[str, Any]:
        def resolved(key: str, value: Any) -> Any:
            return pkgutil.resolve_name(value) if isinstance(value, str) and _takes_path(key) else value

        return {key: resolved(key, value) for key, value in self.policy_kwargs.items()}

    def build(self, observations: Space, actions: Space) -> "StableBaselinesNetwork":
        from stable_baselines3 import PPO

        if self.policy_kwargs.get("use_sde"):
            raise UserError("use_sde is not supported: exploration noise here does not depend on the state.")
        try:
            kind = PPO.policy_aliases.get(self.policy) or pkgutil.resolve_name(self.policy)
            policy = kind(channels_first(observations), actions, lambda _: 0.0, **self.resolved_kwargs())
        except (ImportError, AttributeError, TypeError, ValueError, AssertionError, NotImplementedError) as error:
            raise UserError(f"Cannot build the policy {self.policy} for this environment: {error}") from error
        if not hasattr(policy, "mlp_extractor") or hasattr(policy, "lstm_actor"):
            raise UserError(f"{self.policy} is not a feed-forward actor-critic policy, which is what PPO trains here.")
        del policy.optimizer
        return StableBaselinesNetwork(policy, observations)


def _takes_path(key: str) -> bool:
    return key == "activation_fn" or key.endswith("_class")


def _has_channels_last(space: Space) -> bool:
    return is_image(space) and int(np.argmin(space.shape)) != 0  # type: ignore[arg-type]


def channels_first(space: Space) -> Space:
    """The space as Stable-Baselines3 shows it to a policy."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, channels_first(inner)) for key, inner in space.items()])
    if not _has_channels_last(space):
        return space
    height, width, channels = space.shape  # type: ignore[misc]
    return spaces.Box(0, 255, (channels, height, width), np.uint8)


class StableBaselinesNetwork(Network):
    def __init__(self, policy: Any, observations: Space) -> None:
        super().__init__()
        self.policy = policy
        leaves = leaves_of(observations)
        self._transposed = {key for key, leaf in leaves.items() if _has_channels_last(leaf)}

    @property
    def log_std(self) -> torch.Tensor:
        return self.policy.log_std

    def forward(self, observations: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        if isinstance(observations, dict):
            observations = observations | {key: observations[key].permute(0, 3, 1, 2) for key in self._transposed}
        elif self._transposed:
            observations = observations.permute(0, 3, 1, 2)
        features, towers = self.policy.extract_features(observations), self.policy.mlp_extractor
        for_actor, for_critic = features if isinstance(features, tuple) else (features, features)
        outputs = self.policy.action_net(towers.forward_actor(for_actor))
        return outputs, self.policy.value_net(towers.forward_critic(for_critic))[:, 0]
