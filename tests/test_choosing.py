"""`Learnability`, and how `Chooser` turns any sampler's weights into prompts."""

import io
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from selftaught import UserError
from selftaught.reasoning.prompts.choosing import Chooser
from selftaught.sampling import Fixed, Learnability, LearningProgress, Proportional, Sampler, Uniform
from selftaught.sampling.base import Draws, Topic
from selftaught.sampling.columns import FEW

pytestmark = pytest.mark.quick


def started(sampler, choices, size=500):
    sampler.start([Topic(f"t{place}", 1, size) for place in range(choices)], 1)
    return sampler


def play(sampler, chances, steps=100, attempts=8, costs=None, reward=lambda right, rng: right):
    """`chances` gives each choice's chance of success from the share of the run. Returns the last weights."""
    rng = np.random.default_rng(0)
    for step in range(steps):
        drawn = sampler.draw(16, rng)
        right = rng.random((16, attempts)) < np.array(chances(step / steps))[drawn, None]
        spent = np.ones(16) if costs is None else np.array(costs, float)[drawn]
        sampler.observe_draws(Draws(drawn, list(reward(right.astype(float), rng)), spent))
    return sampler.weights()


def spectrum(done):
    """Mastered, hopeless, guessed, and being learned."""
    return [1, 0, 0.25, 0.1 + 0.5 * done]


@pytest.mark.parametrize("attempts", [1, 2, 8])
@pytest.mark.parametrize("reward", [lambda right, rng: right, lambda right, rng: right - 0.1 * rng.random(right.shape)])
def test_what_is_being_learned_outweighs_the_mastered_the_hopeless_and_the_guessed(attempts, reward):
    weights = play(started(Learnability(), 4), spectrum, 150, attempts, reward=reward)
    assert weights[3] > 0.6
    assert 0.05 / 4 <= weights[:2].min() <= weights[:2].max() < 0.06


@pytest.mark.parametrize("attempts", [1, 8])
@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e12, 0), (3, -1000.1)])
def test_the_rewards_scale_and_offset_change_nothing(attempts, scale, offset):
    plain = play(started(Learnability(), 4), spectrum, 30, attempts)
    moved = play(started(Learnability(), 4), spectrum, 30, attempts, reward=lambda right, rng: scale * right + offset)
    assert moved == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize("attempts", [1, 8])
def test_a_hopeless_choice_returns_once_it_can_be_learned(attempts):
    weights = play(started(Learnability(), 3), lambda done: [0.3, 1, 0.4 * (done > 0.6)], 200, attempts)
    assert weights.argmax() == 2


def test_choices_that_are_alike_keep_like_shares():
    weights = play(started(Learnability(), 6), lambda done: [0.2 + 0.4 * done] * 6)
    assert weights.max() < 2 * weights.min()


@pytest.mark.parametrize(("power", "ratio"), [(0, 1), (0.5, 2), (1, 4)])
def test_weight_falls_with_cost(power, ratio):
    sampler = started(Learnability(floor=0, cost_power=power), 2)
    sampler.observe_draws(
        Draws(np.arange(2), [np.array([0.0, 1])] * 2, np.array([17.0, 83]))
    )  # 22 and 88 with overhead
    assert np.divide(*sampler.weights()) == pytest.approx(ratio)


def test_one_wild_reward_does_not_take_over_the_run():
    sampler = started(Learnability(), 4)
    play(sampler, lambda done: [0.5] * 4, 20)
    sampler.observe_draws(Draws(np.array([0]), [np.array([0, 1, -1e9])], np.ones(1)))
    assert sampler.weights()[0] < 0.5


@pytest.mark.parametrize("attempts", [1, 8])
def test_among_many_the_few_that_can_be_learned_are_found_and_replayed(attempts):
    chances = np.where(np.arange(2000) % 100, 0, 0.4)
    weights = play(started(Learnability(), 2000, size=1), lambda done: chances, 150, attempts)
    assert weights[::100].sum() > 0.2
    assert weights.min() >= 0.05 / 2000


def test_the_untried_come_first_while_no_rewards_differ():
    sampler = started(Learnability(), 3, size=1)
    sampler.observe_draws(Draws(np.arange(2), [np.zeros(8), np.zeros(0)], np.zeros(2)))
    tried, unheard, untried = sampler.weights()
    assert 0 < tried < unheard == untried


def test_plain_rows_are_single_attempts():
    sampler = started(Learnability(), 2)
    for step in range(20):
        sampler.observe(np.arange(2), np.array([1.0, step % 2]))
    assert sampler.weights()[1] > 0.7
    assert sampler.rows.tolist() == [20, 20]


class Lowest(Sampler):
    hears = "rewards"

    def start(self, topics, context):
        super().start(topics, context)
        self.failures = np.zeros(len(topics))

    def observe(self, topics, losses):
        super().observe(topics, losses)
        np.add.at(self.failures, topics, losses == 0)

    def weights(self):
        return 1 + self.failures


def chooser(sampler, ids, groups=None):
    made = Chooser(sampler)
    made.start([str(each) for each in ids], groups, 0, new_run=True, reports=True)
    return made


def steps(made, numbers, count=4):
    chosen = []
    for step in numbers:
        rng = np.random.default_rng(step)
        chosen.append(made.choose(count, rng, step))
        made.observe(chosen[-1], (rng.random((count, 4)) < chosen[-1][:, None] % 3 / 2).tolist(), 5 + chosen[-1])
    return [each.tolist() for each in chosen]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


SAMPLERS = st.sampled_from([Uniform, Proportional, Learnability, Lowest])
GROUPS = st.lists(st.sampled_from("aaabbc"), min_size=1, max_size=40)


@settings(max_examples=40)
@given(make=SAMPLERS, groups=GROUPS, grouped=st.booleans(), count=st.integers(1, 9), pause=st.integers(0, 11))
def test_a_restored_chooser_goes_on_alike_and_repeats_no_prompt_in_a_step(make, groups, grouped, count, pause):
    first, second = (chooser(make(), range(len(groups)), groups if grouped else None) for _ in range(2))
    steps(first, range(pause), count)
    second.load(through_a_file(first.state()))
    chosen = steps(first, range(pause, 12), count)
    assert chosen == steps(second, range(pause, 12), count)
    assert {(len(each), len(set(each))) for each in chosen} == {(count, min(count, len(groups)))}


@settings(max_examples=30)
@given(make=SAMPLERS, groups=GROUPS, count=st.integers(1, 9))
def test_each_prompt_of_a_group_comes_once_before_any_comes_again(make, groups, count):
    made, times = chooser(make(), range(len(groups)), groups), np.zeros(len(groups), int)
    spreads = []
    for chosen in steps(made, range(12), count):
        np.add.at(times, chosen, 1)
        spreads += [np.ptp(times[np.array(groups) == name]) for name in set(groups)]
    assert max(spreads) <= 1


@pytest.mark.parametrize("make", [Uniform, Proportional])
def test_equal_single_prompts_come_as_shuffled_epochs(make):
    epochs = np.reshape(steps(chooser(make(), range(12)), range(6)), (2, 12)).tolist()
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(12))
    assert sorted(epochs[0]) != epochs[0] != epochs[1]


@pytest.mark.parametrize("rest", [0, 2000])
def test_single_prompts_come_as_often_as_their_weights_say(rest):
    made = chooser(Fixed({str(place): 1 + 2 * (place % 2) for place in range(40)}), range(40 + rest))
    times = Counter(np.concatenate([made.choose(2, np.random.default_rng(step), step) for step in range(600)]))
    assert max(times) < 40
    assert sum(times[place] for place in range(1, 40, 2)) / 1200 == pytest.approx(0.75, abs=0.04)


def test_a_group_without_weight_stays_out_even_if_prompts_must_repeat():
    assert steps(chooser(Fixed({"a": 1}), range(3), ["a", "b", "b"]), [0]) == [[0] * 4]
    assert steps(chooser(Fixed({"0": 1}), range(3)), [0]) == [[0] * 4]


def test_a_subclass_hears_every_answer_and_groups_are_logged():
    made = chooser(Lowest(), range(3), ["b", "a", "b"])
    made.observe(np.array([0, 1]), [[0, 0, 1, 1], [1, 1, 1, 1]], [9, 9])
    assert made.table() == [["a", 0.25, 1], ["b", 0.75, 0.5]]
    assert made.metrics() == {
        "topic_weight/a": 0.25,
        "topic_weight/b": 0.75,
        "topic_reward/a": 1,
        "topic_reward/b": 0.5,
    }


def test_a_sampler_that_needs_losses_or_probes_is_refused():
    with pytest.raises(UserError, match="LearningProgress hears losses, but Prompts feeds back rewards"):
        Chooser(LearningProgress())
    with pytest.raises(UserError, match="Probing asks for probes"):
        Chooser(type("Probing", (Lowest,), {"probe_rows_wanted": lambda self: 1})())


@pytest.mark.parametrize(("before", "after"), [(30, 35), (FEW + 30, FEW + 35), (FEW + 30, 35), (30, FEW + 35)])
def test_added_and_removed_prompts_leave_the_others_known(before, after):
    first, second = chooser(Learnability(), range(before)), chooser(Learnability(floor=0), range(after, 0, -1))
    first.observe(np.arange(3), [[0, 1], [0, 1], [1, 1]], [4, 4, 4])
    assert first.sampler.losses[:3].tolist() == [0.5, 0.5, 1]
    second.load(through_a_file(first.state()), ["sampler.floor"])
    assert second.sampler.rows[-3:].tolist() == [0, 2, 2]
    untried, mastered, mixed = second.sampler.weights()[-3:]
    assert mastered < mixed < untried == second.sampler.weights()[0]


def test_an_epoch_goes_on_over_changed_prompts():
    first, second = chooser(Uniform(), range(12)), chooser(Uniform(), range(16))
    seen = steps(first, range(2))
    second.load(first.state())
    assert sorted(np.ravel(seen + steps(second, range(2, 4)))) == list(range(16))


@pytest.mark.parametrize("make", [Learnability, Lowest])
def test_very_many_choices_stay_out_of_the_metrics_and_are_stored_as_tensors(make):
    ids = range(FEW + 1)
    first, second = (chooser(make(), ids, [f"group {each}" for each in ids]) for _ in range(2))
    steps(first, range(3))
    second.load(state := through_a_file(first.state()))
    assert steps(first, range(3, 6)) == steps(second, range(3, 6))
    assert len(str(state)) < 10_000
    assert (first.metrics(), len(first.table())) == ({}, 200)
