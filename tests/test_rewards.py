"""Users' reward functions in TRL's and veRL's signatures, their failures, and the rewards that are shipped."""

import asyncio
import copy
import functools
import math
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selftaught import UserError
from selftaught.errors import InterruptionError
from selftaught.machine import time_limit
from selftaught.reasoning.prompts import equivalence, references
from selftaught.reasoning.prompts.prompt import Prompt
from selftaught.reasoning.prompts.rewarding import Rewards
from selftaught.reasoning.prompts.signatures import Answer
from selftaught.rewards import Pattern, boxed, exact_match, final_number

pytestmark = pytest.mark.quick
TRL = [Prompt(f"p{n}", f"{n} + {n} =", {"answer": str(2 * n), "level": n}) for n in (1, 2, 3)]
VERL = [
    Prompt(
        each.id,
        [{"role": "user", "content": each.prompt}],
        {"data_source": "sums", "reward_model": {"ground_truth": each.columns["answer"]}, "extra_info": {"level": n}},
    )
    for n, each in enumerate(TRL, 1)
]
RIGHT = [1, 0, 0, 1, 0, 0]


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def answers_to(prompts):
    return [Answer(prompt, text, [5] * int(text), text == "4") for prompt in prompts for text in ("2", "4")]


def score(*functions, prompts=TRL, weights=None, timeout=60):
    rewards = Rewards(functions, weights, timeout)
    rewards.check(prompts, "prompts")
    return rewards.score(answers_to(prompts), 3, 10)


def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def plain(completions, answer):
    return [text_of(each) == due for each, due in zip(completions, answer, strict=True)]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return float(solution_str == ground_truth)


async def awaited(completions, answer, **columns):
    await asyncio.sleep(0)
    return plain(completions, answer)


async def awaited_score(solution_str, ground_truth, **others):
    return solution_str == ground_truth


class Judge:
    def __call__(self, completions, answer, **columns):
        return torch.tensor(plain(completions, answer), dtype=torch.bfloat16, requires_grad=True)[:, None]


class Network(torch.nn.Module):
    def forward(self, completions, answer):
        return list(torch.tensor(plain(completions, answer)))


@pytest.mark.parametrize("prompts", [TRL, VERL], ids=["trl", "verl"])
@pytest.mark.parametrize(
    "function",
    [
        *(plain, compute_score, awaited, awaited_score, Judge(), Judge, Network(), Judge().__call__),
        lambda **columns: np.array(plain(columns["completions"], columns["answer"])),
        lambda completions, answer, level: iter(plain(completions, answer)),
        lambda **given: Fraction(given["solution_str"] == given["ground_truth"]),
        lambda data_sources, solution_strs, ground_truths, extra_infos: plain(solution_strs, ground_truths),
        functools.partial(lambda scale, completions, answer: [scale * each for each in plain(completions, answer)], 1),
        *("exact_match", "final_number", "selftaught.rewards.exact_match", "test_rewards.compute_score"),
    ],
)
def test_each_kind_of_function_on_each_kind_of_columns(function, prompts):
    assert score(function, prompts=prompts).total.tolist() == RIGHT


def test_what_each_signature_is_given():
    seen = []
    score(lambda **given: seen.append(given) or [0] * 2, prompts=VERL[:1])
    score(lambda solution_str, **given: seen.append(given) or 0, prompts=[VERL[0], TRL[0]])
    state = seen[0].pop("trainer_state")
    assert (state.global_step, state.max_steps) == (3, 10)
    assert callable(seen[0].pop("log_extra"))
    assert callable(seen[0].pop("log_metric"))
    assert seen[0] == {name: [value] * 2 for name, value in VERL[0].columns.items()} | {
        "prompts": [VERL[0].prompt] * 2,
        "completions": [[{"role": "assistant", "content": text}] for text in "24"],
        "completion_ids": [[5] * 2, [5] * 4],
        "cut_short": [False, True],
    }
    assert seen[2] == {"data_source": "sums", "ground_truth": "2", "extra_info": {"level": 1, "cut_short": True}}
    assert seen[3] == {"data_source": None, "ground_truth": "2", "extra_info": TRL[0].columns | {"cut_short": False}}


def test_weights_names_and_extras():
    def easy(level, log_metric, log_extra, **columns):
        log_metric("seen, all", 4)
        log_metric("seen, all", 6)
        log_extra("level", level)
        log_extra("said", columns["completions"])
        return [2 if each == 1 else None for each in level]

    def graded(solution_str, ground_truth):
        return {"score": -1, "acc": solution_str == ground_truth, "pred": solution_str}

    scored = score(plain, easy, graded, plain, lambda completions: [9] * 6, weights=[1, 0.5, -2, 1, 0])
    assert scored.total.tolist() == [5, 3, 2, 4, 2, 2]
    assert list(scored.by_name) == ["plain", "easy", "graded", "plain_2", "lambda"]
    np.testing.assert_equal(scored.by_name["easy"], [2, 2, *[math.nan] * 4])
    extras = {name: values.tolist() for name, values in scored.extras.items()}
    assert extras == {"easy/seen_all": [5] * 6, "easy/level": [1, 1, 2, 2, 3, 3], "graded/acc": RIGHT}
    nothing = Rewards([lambda completions: 1 / 0], None, 1).score([], 0, None)
    assert nothing.total.shape == nothing.by_name["lambda"].shape == (0,)


def test_a_function_cannot_change_what_others_see():
    def wreck(prompts, completion_ids, reward_model, **columns):
        return [
            len([p.pop(), t.pop(), r.pop("ground_truth")])
            for p, t, r in zip(prompts, completion_ids, reward_model, strict=True)
        ]

    answers = answers_to(VERL)
    before = copy.deepcopy(answers)
    rewards = Rewards([wreck, lambda solution_str, extra_info: extra_info.pop("level"), exact_match], None, 60)
    assert rewards.score(answers, 0, None).by_name["exact_match"].tolist() == RIGHT
    assert answers == before


def test_asynchronous_functions_run_side_by_side_in_one_lasting_loop():
    ready, loops = asyncio.Event(), set()

    async def first(completions):
        loops.add(asyncio.get_running_loop())
        return [await ready.wait()] * 6

    async def second(completions):
        ready.set()
        return [1] * 6

    async def in_a_notebook():
        return score(first, second)

    assert score(first, second).total.tolist() == asyncio.run(in_a_notebook()).total.tolist() == [2] * 6
    assert len(loops) == 1


def spin():
    while True:
        pass


def stubborn():
    while True:
        try:
            time.sleep(5)
        except BaseException:
            continue


def forgiving():
    try:
        time.sleep(60)
    except BaseException:
        return 0


def alarmed():
    """As math-verify does."""
    before = signal.signal(signal.SIGALRM, lambda *_: None)
    signal.alarm(50)
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)
    time.sleep(60)


def batched(fault):
    def mine(completions, level):
        return [fault() if pair == ("4", 2) else 0 for pair in zip(completions, level, strict=True)]

    return mine


def single(fault):
    def mine(solution_str, extra_info):
        return fault() if (solution_str, extra_info["level"]) == ("4", 2) else 0

    return mine


def asynchronous(fault):
    async def mine(completions, level):
        return batched(fault)(completions, level)

    return mine


def failure(function, timeout=60):
    with pytest.raises(InterruptionError) as caught:
        score(function, timeout=timeout)
    assert re.search(r"(?s)mine .*test_rewards.py, line \d+.*\n  prompt p2: 2 \+ 2 =", str(caught.value))
    return str(caught.value)


@pytest.mark.parametrize("kind", [batched, single, asynchronous])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError: division by zero (at"),
        (lambda: {}["levle"], "columns are: answer, level"),
        (sys.exit, "raised SystemExit"),
        (lambda: math.nan, "returned nan"),
        (lambda: torch.tensor(-math.inf), "returned tensor(-inf)"),
        (lambda: "1.0", "returned '1.0'"),
        (lambda: [1, 2], "returned [1, 2]"),
        (lambda: {"acc": 1}, "without `score`, of: acc"),
        (lambda: None, "Every reward returned None"),
    ],
)
def test_a_fault_is_laid_at_its_prompt(kind, fault, message):
    said = failure(kind(fault))
    assert message in said
    assert said.endswith("answer: 4")


def test_the_wrong_length_and_a_fault_that_does_not_come_again():
    def mine(completions, level):
        return [0 for each in level if each != 2]

    assert "a list of length 4 for 6 answers" in failure(mine)
    with pytest.raises(InterruptionError, match=r"(?s)returned 1.0, where a list.*prompt p1"):
        score(lambda completions: 1.0)
    once = iter([0])
    with pytest.raises(InterruptionError, match=r"(?s)batch of 3 prompts, and none.*prompt p1"):
        score(lambda completions: [1 / next(once, 1)] * len(completions))


@pytest.mark.parametrize("kind", [batched, single])
@pytest.mark.parametrize("fault", [spin, stubborn, forgiving, alarmed, lambda: re.match("(a+)+$", "a" * 60 + "b")])
def test_a_hang_is_ended(kind, fault, monkeypatch):
    monkeypatch.setattr(time_limit, "_CLEAN_UP", 0.05)
    tracer = sys.gettrace()
    assert "took more than 0.2 s (at" in failure(kind(fault), timeout=0.2)
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)
    assert sys.gettrace() is tracer


def test_a_hang_in_a_coroutine_or_off_the_main_thread():
    async def mine(completions, level):
        await asyncio.sleep(60 * (2 in level))
        return level

    assert f"line {mine.__code__.co_firstlineno + 1})" in failure(mine, timeout=0.2)
    assert score(awaited).total.tolist() == RIGHT
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(score, plain).result().total.tolist() == RIGHT
        assert "took more" in pool.submit(failure, batched(spin), 0.2).result()
        assert "ZeroDivisionError" in pool.submit(failure, batched(lambda: 1 / 0)).result()


@pytest.mark.slow
@pytest.mark.parametrize("work", ["sum(itertools.repeat(0))", "ThreadPoolExecutor().submit(time.sleep, 500).result()"])
def test_native_code_that_heeds_no_signal_or_a_hung_thread_does_not_keep_the_process(work):
    script = f"""if 1:
        import itertools, time; from concurrent.futures import ThreadPoolExecutor
        from selftaught.machine import time_limit
        time_limit._LAST_RESORT = 0.5
        time_limit.TimeLimit(0.1, str).run(lambda: {work})
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "Timeout (" in result.stderr


BOTH = [Prompt("a", "?", {"answer": "2", "solution": "4"})]


@pytest.mark.parametrize(
    ("function", "prompts", "message"),
    [
        (lambda completions, answers: 0, TRL, "needs the column answers, which prompts lacks.*Did you mean answer"),
        (lambda completion, **columns: 0, TRL, "Did you mean completions"),
        (lambda text, truth: 0, TRL, r"takes \(text, truth\), and so no answer"),
        (lambda completions, /: 0, TRL, "by position alone"),
        (lambda solution_str, judge: 0, TRL, "also needs judge"),
        (compute_score, [Prompt("a", "?", {})], "needs the column reward_model.ground_truth"),
        (compute_score, BOTH, "prompt a: its answer and its solution differ"),
        (lambda **columns: 0, [Prompt("a", "?", {"completions": 1})], "Rename the column"),
        ("exact_match", BOTH, "prompt a: its answer and its solution differ.*answer_column"),
        ("exact_match", [Prompt("a", "?", {"target": 1})], "needs a reference answer.*columns are: prompt, target"),
        ("exact_match", [*TRL, Prompt("a", "?", {"answer": ""})], "No reward applies to 1 of prompts.*: a"),
        ("exact_match", [Prompt("a", "?", {"answer": [1, 2]})], "must be text or a number"),
        ("final_number", [Prompt("a", "?", {"answer": "1,5"})], "'1,5' is not one number"),
        ("exact_mach", TRL, "Did you mean exact_match"),
        ("test_rewards.compute_scor", TRL, "has no compute_scor. Did you mean compute_score"),
        ("my_rewrads.f", TRL, "no module my_rewrads.*Did you mean my_rewards"),
        ("my_rewrads.py:f", TRL, "no file my_rewrads.py. Did you mean my_rewards.py"),
        ("my_rewards.f", TRL, r"ModuleNotFoundError: No module named 'absent' \(at .*my_rewards.py, line 2"),
        ("my_rewards.py", TRL, "path/to/file.py:function"),
        ("test_rewards.RIGHT", TRL, "which is a list"),
        ("Pattern", TRL, "missing a required argument: 'pattern'.*init_args"),
        ({"class_path": "Pattern", "init_args": {"pattern": "("}}, TRL, "no regular expression"),
        ({"class_path": "Pattern", "pattern": "a"}, TRL, "Write {class_path"),
        ({"class_path": "exact_match", "init_args": {"colum": "a"}}, TRL, "colum.*Did you mean answer_column"),
        (1.0, TRL, "neither a function"),
    ],
)
def test_what_is_refused_before_training(function, prompts, message):
    Path("my_rewards.py").write_text("import os\nimport absent\n")
    with pytest.raises(UserError, match=message):
        Rewards([function], None, 60).check(prompts, "prompts")


@pytest.mark.parametrize(("weights", "timeout"), [([1, 1], 1), ([0], 1), ([math.nan], 1), (None, 0), (None, math.nan)])
def test_bad_settings(weights, timeout):
    with pytest.raises(UserError, match=r"reward_weights|reward_timeout"):
        Rewards([plain], weights, timeout)


def test_names_find_files_and_modules_and_the_digest_follows_their_source():
    source = "BONUS = 1\ndef helper(): return BONUS\ndef other(): return 7\ndef f(completions): return [helper()] * 6\n"

    def digest(text):
        Path("folder/mine.py").write_text(text)
        return Rewards(["folder/mine.py:f"], None, 1).digest()

    Path("folder").mkdir()
    first = digest(source)
    Path("in_this_folder.py").write_text(f"# Another place.\n\n{source}")
    assert Rewards(["in_this_folder.f"], None, 1).digest() == first == digest(source.replace("7", "8"))
    assert (
        len({first, *(digest(source.replace(*edit)) for edit in [("= 1", "= 2"), ("n B", "n -B"), ("6", "3*2")])}) == 4
    )
    assert score("folder/mine.py:f", "in_this_folder.f", "folder.mine:f").total.tolist() == [3] * 6
    made = [Pattern("a"), Pattern("b"), functools.partial(plain, answer=1), functools.partial(plain, answer=2), Judge()]
    assert len({Rewards([each], None, 1).digest() for each in made + copy.deepcopy(made)}) == 5


@pytest.mark.parametrize(
    ("reward", "reference", "right", "wrong"),
    [
        (exact_match, "Paris", [" Paris\n"], ["paris", "Paris.", ""]),
        (exact_match, "007", ["007"], ["7"]),
        (exact_match, 0, ["0"], ["1"]),
        (exact_match, 72.0, ["72"], ["72.5"]),
        (
            final_number,
            "6 * 12 = <<72>>\n#### 72",
            ["1, 2 and 72.", "$72.00", "144/2", "80-72"],
            ["72 or 7", "-72", "172"],
        ),
        (final_number, "1,000", ["1000", r"\boxed{1{,}000}", "1e3"], ["1,0000", "1.000", "1/0", "9" * 5000, "none"]),
        (final_number, -0.5, ["x = -.5", r"-\frac{1}{2}", "\N{MINUS SIGN}0.50", "-$0.5"], ["0.5", "3-0.5"]),
        (final_number, r"So $\boxed{25\%}$.", ["25%"], ["0.25"]),
    ],
)
def test_known_verdicts(reward, reference, right, wrong):
    texts = right + wrong
    expected = [1] * len(right) + [0] * len(wrong)
    assert reward(texts, solution=[reference] * len(texts)) == expected
    chats = [[{"role": "assistant", "content": text}] for text in texts]
    assert reward(chats, reward_model=[{"ground_truth": reference}] * len(texts)) == expected


@given(st.integers(-(10**9), 10**9), st.text(), st.text(" .!\nabc"))
def test_the_last_number_is_found_after_any_text(number, before, after):
    assert final_number([f"{before} {number:,} {after}"], answer=[number]) == [1]
    assert references.last_box(f"{before} \\boxed{{x^{{{number}}}}}{after}") == f"x^{{{number}}}"


def test_the_reference_is_chosen_or_agreed_on():
    chosen = {"class_path": "exact_match", "init_args": {"answer_column": "solution"}}
    assert score(chosen, prompts=BOTH).total.tolist() == [0, 1]
    nested = functools.partial(final_number, answer_column="extra_info.level")
    assert score(nested, prompts=VERL).total.tolist() == [0, 0, 1, 0, 0, 0]
    assert exact_match(["2", "2"], answer=["2", None], solution=[r"It is \boxed{2}.", None]) == [1, None]


def test_patterns():
    texts = ["<a>1\n2</a>\n", "So <a>1</a>", "<a>1"]
    assert Pattern("<a>.*</a>")(texts) == [1, 0, 0]
    assert Pattern("<a>.*</a>", anywhere=True)(texts) == [1, 1, 0]
    scored = score({"class_path": "Pattern", "init_args": {"pattern": "4", "name": "four"}}, prompts=VERL)
    assert scored.by_name["four"].tolist() == [0, 1] * 3


@pytest.mark.slow
def test_boxed_outlives_what_a_model_may_write(monkeypatch):
    right = [r"\boxed{0.5}", r"\boxed{3} no, $\boxed{\dfrac{2}{4}}$.", r"\boxed{2^{-1}}"]
    wrong = [r"\boxed{\frac12} or \boxed{3}", "1/2", r"\boxed{\frac{1}{2}", r"\boxed{}", r"\boxed{open('made', 'w')}"]
    for reference in (r"\frac{1}{2}", "$1/2$", r"Halve it: \boxed{\frac12}", 0.5):
        assert boxed(right + wrong, solution=[reference] * 8) == [1] * 3 + [0] * 5
    assert not Path("made").exists()
    monkeypatch.setattr(equivalence, "CPU_SECONDS", 0.5)
    texts = [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{(10^{10})!}", r"\boxed{\sqrt{4}}"]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(boxed, texts, answer=[2] * 3).result() == [0, 0, 1]


@pytest.mark.slow
def test_a_users_own_call_of_math_verify():
    from math_verify import parse, verify

    assert (
        score(lambda solution_str, ground_truth: verify(parse(ground_truth), parse(solution_str))).total.tolist()
        == RIGHT
    )


@pytest.mark.slow
def test_trls_own_functions():
    rewards = pytest.importorskip("trl.rewards", reason="TRL comes with the benchmark extra")
    overlong = {"max_completion_len": 4, "soft_punish_cache": 2}
    made = {"class_path": "trl.rewards.get_soft_overlong_punishment", "init_args": overlong}
    scored = score("trl.rewards.think_format_reward", made, rewards.get_repetition_penalty_reward(), prompts=VERL)
    assert [each.tolist() for each in scored.by_name.values()] == [[0] * 6, [0, -1] * 3, [0, -0.5] * 3]
