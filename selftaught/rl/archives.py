"""Stable-Baselines3's `.zip` files: reading the weights of one, and writing one that plays as a policy of ours does."""

import copy
import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space, spaces
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from selftaught.errors import UserError, explained
from selftaught.files.outputs import output
from selftaught.rl.networks import ACTIVATIONS, MLP, Architecture
from selftaught.rl.policy import Policy
from selftaught.rl.spaces import Tensors, is_image, leaves_of, outputs_for
from selftaught.rl.stable_baselines import StableBaselines, channels_first

WEIGHTS_LIMIT = 2**33
_WHOLE = "features_extractor.policy."


def read_weights(path: Path, policy: Policy) -> dict[str, torch.Tensor]:
    """The archive's weights, under the names that `policy` gives them. Its pickled settings are never opened."""
    try:
        with explained(f"Cannot read {path}"), zipfile.ZipFile(path) as archive:
            if archive.getinfo("policy.pth").file_size > WEIGHTS_LIMIT:
                raise UserError(f"The weights in {path} take more than the limit of {WEIGHTS_LIMIT // 2**30} GiB.")
            weights = dict(torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True))
    except (zipfile.BadZipFile, KeyError, pickle.UnpicklingError, RuntimeError, EOFError, TypeError) as error:
        raise UserError(f"{path} is not a Stable-Baselines3 archive with a policy.pth of plain tensors.") from error
    if whole := {name.removeprefix(_WHOLE): value for name, value in weights.items() if name.startswith(_WHOLE)}:
        return whole
    if isinstance(policy.architecture, StableBaselines):
        return {f"network.policy.{name}": value for name, value in weights.items()}
    # A shared extractor is stored three times over.
    return {f"network.{name}": value for name, value in weights.items() if not name.startswith(("pi_", "vf_"))}


class PolicyExtractor(BaseFeaturesExtractor):
    """A whole policy of ours, whose outputs and value are the features. Exported archives name this class."""

    def __init__(self, observations: Space, architecture: Architecture, actions: Space, normalise: bool) -> None:
        super().__init__(observations, outputs_for(actions) + 1)
        self.policy = Policy(architecture, observations, actions, normalise)

    def forward(self, observations: Tensors) -> torch.Tensor:
        space = self.policy.observation_space
        if isinstance(observations, dict):
            observations = {key: _as_given(x, space[key]) for key, x in observations.items()}  # type: ignore[index]
        else:
            observations = _as_given(observations, space)
        observations = self.policy.normalised(observations)
        values = self.policy.network(observations)[1]
        return torch.cat([self.policy.network.playing(observations), values[:, None]], dim=1)


def _as_given(x: torch.Tensor, space: Space) -> torch.Tensor:
    return x.reshape(len(x), -1).argmax(-1) if isinstance(space, spaces.Discrete) else x


def write_archive(policy: Policy, path: Path) -> None:
    """For `MaskablePPO.load`, or for `PPO.load` if the actions are continuous."""
    observations, actions, settings = policy.observation_space, policy.action_space, policy.architecture
    leaves = leaves_of(observations).values()
    if any(getattr(space, "start", torch.zeros(1)).any() for space in [actions, *leaves]):
        raise UserError(
            "Stable-Baselines3 takes only discrete spaces that start at 0, so this policy cannot be exported."
        )
    algorithm = PPO if isinstance(actions, spaces.Box) else MaskablePPO
    name = "MultiInputPolicy" if isinstance(observations, spaces.Dict) else "MlpPolicy"
    network = copy.deepcopy(policy.network).cpu()
    kwargs: dict[str, Any]
    if isinstance(settings, StableBaselines) and settings.policy in PPO.policy_aliases and not policy.normalised_keys:
        name, kwargs, observations = settings.policy, settings.resolved_kwargs(), channels_first(observations)
        weights = network.get_submodule("policy").state_dict()
    elif type(settings) is MLP and not policy.normalised_keys and not any(map(is_image, leaves)):
        kwargs = {"net_arch": list(settings.hidden), "activation_fn": ACTIVATIONS[settings.activation]}
        weights = network.state_dict()
    else:
        kwargs, weights = _wrapped(policy)

    model = algorithm(name, None, policy_kwargs=kwargs, device="cpu", n_steps=64, _init_setup_model=False)  # type: ignore[arg-type]
    model.observation_space, model.action_space, model.n_envs = observations, actions, 1
    model._setup_model()
    model.policy.load_state_dict(weights)
    with output(path) as temporary, temporary.open("wb") as file:
        model.save(file)


def _wrapped(policy: Policy) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The settings and weights of a stock policy whose heads only pass on what `PolicyExtractor` gives them."""
    own = {
        "architecture": policy.architecture,
        "actions": policy.action_space,
        "normalise": bool(policy.normalised_keys),
    }
    kwargs = {
        "features_extractor_class": PolicyExtractor,
        "features_extractor_kwargs": own,
        "net_arch": [],
        "normalize_images": False,
    }
    passing = torch.eye(outputs_for(policy.action_space) + 1)
    weights = {f"{p}{_WHOLE}{name}": x for name, x in policy.state_dict().items() for p in ("", "pi_", "vf_")}
    for head, rows in (("action_net", passing[:-1]), ("value_net", passing[-1:])):
        weights |= {f"{head}.weight": rows, f"{head}.bias": torch.zeros(len(rows))}
    if isinstance(policy.action_space, spaces.Box):
        weights["log_std"] = policy.network.log_std.detach()  # type: ignore[operator]
    return kwargs, weights
