"""PPO's parts: known answers, sb3-contrib's numbers, and the mistakes that other implementations have shipped."""

import os
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib import MaskablePPO
from stable_baselines3.common.logger import Logger

from selftaught import UserError
from selftaught.errors import WorkerError
from selftaught.rl import MLP, Architecture, Network, StableBaselines
from selftaught.rl.collector import Collector
from selftaught.rl.distributions import Categorical, Gaussian
from selftaught.rl.environments import Batched, InProcess
from selftaught.rl.evaluation import play_episodes
from selftaught.rl.moments import Moments
from selftaught.rl.objective import Objective, advantages_of
from selftaught.rl.policy import Policy
from selftaught.rl.recipe import EnvRecipe
from selftaught.rl.workers import Subprocess

BLOCK_BLAST = EnvRecipe("selftaught/BlockBlast-v0", {"board_size": 4})


class Readout(Architecture, Network):
    """Values a state at ten times its first number."""

    def build(self, observations, actions):
        self.logits = torch.nn.Parameter(torch.zeros(int(actions.n)))
        return self

    def forward(self, observations):
        return self.logits.expand(len(observations), -1), 10 * observations[:, 0]


def collect(envs, steps, architecture=None, gamma=0.5, gae_lambda=0.5, normalise_rewards=False):
    torch.manual_seed(0)
    policy = Policy(architecture or MLP(), envs.observation_space, envs.action_space, False)
    collector = Collector(envs, gamma, gae_lambda, normalise_rewards)
    collector.restart(range(envs.count))
    return policy, collector.collect(policy, steps)


@pytest.mark.quick
def test_advantages_by_hand():
    rewards, values, next_values = (np.array(x, float)[:, None] for x in ([1, 2, 3], [4, 5, 6], [5, 0, 8]))
    ended = np.array([[False], [True], [False]])
    assert advantages_of(rewards, values, next_values, ended, 0.5, 0.5)[:, 0].tolist() == [-0.5 - 0.75, -3, 1]


@pytest.mark.quick
@pytest.mark.parametrize(("settings", "last_target"), [({"max_episode_steps": 2}, 1 + 0.5 * 20), ({"dies_at": 2}, 1)])
def test_a_time_limit_is_not_death_and_both_cut_the_sum(settings, last_target):
    data = collect(InProcess(EnvRecipe("toy_envs:Counter-v0", settings), 1), 4, Readout())[1].data
    assert data.observations[:, 0].tolist() == [0, 1, 0, 1]
    assert data.returns.tolist() == [6 + 0.25 * (last_target - 10), last_target] * 2


@pytest.mark.quick
def test_the_step_that_a_batched_environment_spends_on_a_reset_is_dropped():
    envs = Batched(EnvRecipe("CartPole-v1", {"max_episode_steps": 3}), 2)
    _, (data, statistics, _) = collect(envs, 8, Readout(), gamma=0.0)
    assert data.returns.tolist() == pytest.approx([1.0] * 12)
    assert (statistics["episodes"], statistics["length_mean"], statistics["return_mean"]) == (4, 3, 3)


@pytest.mark.quick
def test_a_rollout_in_which_no_episode_ends():
    statistics = collect(InProcess(EnvRecipe("toy_envs:Counter-v0"), 2), 5)[1].statistics
    assert statistics["episodes"] == 0
    assert "return_mean" not in statistics
    assert np.isfinite(list(statistics.values())).all()


@pytest.mark.parametrize(
    "recipe", [BLOCK_BLAST, EnvRecipe("toy_envs:Masked-v0"), EnvRecipe("toy_envs:Masked-v0", {"convention": "info"})]
)
def test_before_the_first_update_every_ratio_is_one(recipe):
    policy, rollout = collect(InProcess(recipe, 3), 20)
    assert not rollout.data.masks.all()
    assert Objective(0.2, None, 0.01, 0.5)(policy, rollout.data).log_ratios.abs().max() < 1e-6


@pytest.mark.quick
def test_a_masked_action_has_no_probability_and_gradients_stay_finite():
    logits = torch.tensor([[1e9, 0.0, 1.0, 1e4]]).repeat(5000, 1).requires_grad_()
    distribution = Categorical(logits, torch.tensor([False, True, True, False]).expand(5000, -1))
    assert distribution.log_probs.exp()[0, [0, 3]].tolist() == [0, 0]
    torch.manual_seed(0)
    assert distribution.sample().bincount(minlength=4).tolist() == pytest.approx([0, 1345, 3655, 0], rel=0.06)
    assert distribution.mode()[0] == 2
    assert distribution.entropy()[0].item() == pytest.approx(0.5822, abs=1e-4)
    distribution.entropy().sum().backward()
    assert logits.grad.isfinite().all()
    assert not logits.grad[:, [0, 3]].any()


@pytest.mark.quick
def test_a_mask_that_leaves_no_action_is_a_clear_error():
    with pytest.raises(UserError, match="masked every action"):
        collect(InProcess(EnvRecipe("toy_envs:Spaces-v0", {"fault": "no-action"}), 2), 2)


@pytest.mark.quick
def test_the_gaussian_is_torchs():
    means, log_std, actions = torch.randn(5, 2), torch.randn(2), torch.randn(5, 2)
    ours, reference = Gaussian(means, log_std), torch.distributions.Normal(means, log_std.exp())
    torch.testing.assert_close(ours.log_prob(actions), reference.log_prob(actions).sum(-1))
    torch.testing.assert_close(ours.entropy(), reference.entropy().sum(-1))


@pytest.mark.quick
@given(st.lists(st.lists(st.floats(-1e3, 1e3), max_size=5), min_size=1, max_size=4).filter(any))
def test_pooled_moments_are_those_of_the_whole(parts):
    whole = np.concatenate(parts)
    pooled = Moments.pooled(Moments.of(np.array(part)) for part in parts)
    assert pooled == pytest.approx((len(whole), whole.mean(), whole.var()), abs=1e-6)


@pytest.mark.quick
def test_rewards_are_divided_by_the_deviation_of_the_discounted_return():
    envs = InProcess(EnvRecipe("toy_envs:Counter-v0", {"dies_at": 2}), 1)
    rollout = collect(envs, 4, Readout(), normalise_rewards=True)[1]
    assert rollout.data.returns[1].item() == pytest.approx(1 / np.std([1, 1.5]))
    assert rollout.statistics["return_mean"] == 2


@pytest.mark.parametrize("value_clip", [None, 0.05])
@pytest.mark.parametrize("architecture", [MLP(), StableBaselines("MultiInputPolicy")], ids=["ours", "theirs"])
def test_advantages_losses_and_gradients_equal_maskable_ppos(architecture, value_clip):
    """sb3-contrib plays our actions in its own copy of the game, so each side works out its own rollout."""
    recipe, steps = (
        EnvRecipe(BLOCK_BLAST.id, BLOCK_BLAST.kwargs | {"max_episode_steps": 5, "rewards": {"scale": 0.01}}),
        64,
    )
    policy, (data, statistics, _) = collect(InProcess(recipe, 1), steps, architecture, 0.9, 0.8)
    assert statistics["length_mean"] < 5
    options = {"gamma": 0.9, "gae_lambda": 0.8, "ent_coef": 0.03, "clip_range_vf": value_clip, "max_grad_norm": 1e9}
    peer = MaskablePPO(
        "MultiInputPolicy", recipe.make(), n_steps=steps, batch_size=steps, n_epochs=1, seed=0, **options
    )
    own = getattr(policy.network, "policy", policy.network)
    peer.policy.load_state_dict(own.state_dict())
    actions = iter(data.actions)
    peer.policy.action_dist.get_actions = lambda deterministic: next(actions)[None]
    _, callback = peer._setup_learn(steps)
    peer.set_logger(Logger(None, []))
    peer.collect_rollouts(peer.env, callback, peer.rollout_buffer, steps)
    for ours, theirs in ((data.advantages, "advantages"), (data.returns, "returns"), (data.log_probs, "log_probs")):
        torch.testing.assert_close(ours, torch.tensor(getattr(peer.rollout_buffer, theirs)).flatten())

    for weight in own.parameters():  # far enough for both clips to bite
        weight.data += 0.05 * torch.randn_like(weight)
    peer.policy.load_state_dict(own.state_dict())
    peer.train()
    objective = Objective(0.2, value_clip, 0.03, 0.5)
    standardised = (data.advantages - statistics["advantage_mean"]) / (statistics["advantage_std"] + 1e-8)
    loss = objective(policy, data._replace(advantages=standardised))
    loss.total.backward()
    ours, theirs = objective.diagnostics(loss), peer.logger.name_to_value
    assert 0 < ours["clip_fraction"] < 1
    for name in ("loss", "value_loss", "approx_kl", "clip_fraction", "policy_gradient_loss"):
        assert ours[name.replace("_gradient", "")].item() == pytest.approx(theirs[f"train/{name}"], abs=1e-5)
    assert statistics["explained_variance"] == pytest.approx(theirs["train/explained_variance"], abs=1e-5)
    torch.testing.assert_close(*({k: w.grad for k, w in each.named_parameters()} for each in (own, peer.policy)))


def test_all_three_kinds_of_vector_environment_give_the_same_rollout():
    rollouts = []
    for envs in (InProcess(BLOCK_BLAST, 5), Batched(BLOCK_BLAST, 5), Subprocess(BLOCK_BLAST, 5, 2)):
        with closing(envs):
            rollouts.append(collect(envs, 30)[1])
    for other in rollouts[1:]:
        torch.testing.assert_close(tuple(other.data), tuple(rollouts[0].data), atol=0, rtol=0)
        assert other.info_means == pytest.approx(rollouts[0].info_means)
    assert rollouts[0].info_means["game/blocks"] == rollouts[0].statistics["length_mean"]


@pytest.mark.parametrize(("fault", "message"), [("raise", "(?s)Traceback.*the simulator broke"), ("die", "status -9")])
def test_a_crashed_worker_is_explained_and_leaves_no_process(fault, message):
    envs = Subprocess(EnvRecipe("toy_envs:Spaces-v0", {"fault": fault}), 2, 2)
    processes = [process.pid for process, _ in envs._workers]
    with pytest.raises(WorkerError, match=message):
        collect(envs, 2)
    for pid in processes:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.quick
@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
)
def test_classic_control_goes_on_exactly_from_a_saved_state(name):
    recipe = EnvRecipe(name, {"max_episode_steps": 7})
    policy, _ = collect(InProcess(recipe, 1), 2)
    first, second = (Collector(InProcess(recipe, 2), 0.9, 0.9, False) for _ in range(2))
    first.restart([1, 2])
    second.restart([3, 4])
    first.collect(policy, 10)
    torch.save(first.state_dict(), "state.pt")
    second.load_state_dict(torch.load("state.pt", weights_only=True))
    rollouts = [(torch.manual_seed(0), tuple(each.collect(policy, 20).data))[1] for each in (first, second)]
    torch.testing.assert_close(*rollouts, atol=0, rtol=0)


@pytest.mark.parametrize("kind", [InProcess, Batched])
def test_evaluation_counts_one_episode_for_each_seed_and_those_at_the_cap(kind):
    def first_legal(view):
        return view.masks.argmax(axis=1)

    expected = []
    for seed in range(12):
        env, total, ended, moves = gymnasium.make(BLOCK_BLAST.id, board_size=4).unwrapped, 0.0, False, 0
        env.reset(seed=seed)
        while not ended and moves < 6:
            _, reward, ended, _, _ = env.step(env.action_masks().argmax())
            total, moves = total + reward, moves + 1
        expected.append((total, env.episode_info()["game/stages"], not ended))
    returns, stages, capped = np.array(expected).T
    episodes = play_episodes(kind(BLOCK_BLAST, 12), first_legal, range(12), 6)
    assert 0 < capped.sum() < 12
    assert episodes.results.keys() == {"return", "length", "game/stages", "game/lines", "game/blocks"}
    assert episodes.results["return"] == pytest.approx(returns)
    figures = [
        episodes.summary()[name] for name in ("stages_mean", "stages_median", "stages_p90", "stages_max", "capped")
    ]
    assert figures == [stages.mean(), np.median(stages), np.percentile(stages, 90), stages.max(), capped.sum()]
