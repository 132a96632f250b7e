"""What a config or a flag says is what the run gets."""

import json
import pickle
from decimal import Decimal
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import checkpoint_of

from selftaught.cli import configs
from selftaught.errors import UserError
from selftaught.files import scalars
from selftaught.files.records import read_json
from selftaught.files.yaml_files import dump_yaml, flatten, load_settings, read_yaml
from selftaught.run.trainer_arguments import checked

pytestmark = pytest.mark.quick


@pytest.fixture
def parsed(cli):
    """The settings that a command line gives, with `overlay` after its configs."""

    def run(*arguments, overlay=""):
        Path("overlay.yaml").write_text(overlay)
        return flatten(yaml.safe_load(cli(*arguments, "--config", "overlay.yaml", "--print_config").out))

    return run


def exactly(settings, expected):
    """`==` would take 1000.0 for 1000, and 0 for False."""
    assert {key: repr(settings[key]) for key in expected} == {key: repr(value) for key, value in expected.items()}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data:\n  context: 8\nmodel: {lr: 1}\ndata:\n  batch_size: 2\n", "lines 1 and 4: the key data is"),
        ("data:\n  context: 8\n\n  'context': 9\n", "lines 2 and 4: the key data.context is"),
        ("data:\n  tasks:\n  - {name: a}\n  - name: b\n    name: c\n", r"lines 4 and 5: the key data.tasks\[1\].name"),
        ("data.context: 8\ndata:\n  context: 9\n", "lines 1 and 3: the key data.context"),
        ("data:\n  context: 8\n  init_args:\n    context: 9\n", "lines 2 and 4: the key data.context"),
        ("data:\n  sampler: Uniform\ndata.sampler.class_path: Fixed\n", "lines 2 and 3: the key data.sampler"),
        ("data:\n  replay: null\ndata.replay.every: 3\n", "lines 2 and 3: the key data.replay"),
        ("schedule:\n  1000: {a: 1}\n  1e3: {b: 1}\n", "lines 2 and 3: the key schedule.1e3"),
        ("a:\n  <<: {b: 1, b: 2}\n", "line 2: the key b"),
        ('{"data": {"context": 8,\n "context": 9}}', "lines 1 and 2: the key data.context"),
        ("data: {context: 8}\n---\nmodel: {lr: 1}\n", "line 3: a second YAML document"),
    ],
)
def test_a_setting_that_would_be_lost_is_refused_with_its_lines(text, message):
    Path("mine.yaml").write_text(text)
    for read in (read_yaml, configs.read):
        with pytest.raises(UserError, match=f"mine.yaml, {message}"):
            read(Path("mine.yaml"))


def test_a_duplicate_is_refused_in_json_in_a_flag_and_in_a_file_that_a_flag_names(cli, fit):
    Path("index.json").write_text('{\n\t"a": [{"name": 1}],\n\t"b": [{"name": 2,\n\t\t"name": 3}]\n}')
    with pytest.raises(UserError, match=r"index.json, lines 3 and 4: the key b\[0\].name"):
        read_json(Path("index.json"))
    error = cli(*fit, "--data.sampler", "Fixed", "--data.sampler.weights", "{code: 1, code: 2}", status=2).err
    assert "--data.sampler.weights, line 1: the key code is a duplicate" in error
    Path("trainer.yaml").write_text("max_steps: 1\nmax_steps: 2\n")
    assert "lines 1 and 2: the key max_steps" in cli(*fit, "--trainer", "trainer.yaml", status=2).err


def test_merge_keys_and_document_marks_are_no_duplicates():
    Path("mine.yaml").write_text("---\na: &a {x: 1, y: 2}\nb: &b {<<: *a, x: 3}\nc: {<<: [*b, *a], y: 4}\n---\n")
    assert read_yaml(Path("mine.yaml")) == {"a": {"x": 1, "y": 2}, "b": {"x": 3, "y": 2}, "c": {"x": 3, "y": 4}}


def test_empty_groups_keep_the_earlier_settings(parsed, fit):
    before = parsed(*fit)
    for overlay in (
        "data:\n  # context: 8\nmodel:\ntrainer:\ncheckpoint:\n",
        "data: {}\nmodel: {init_args: {network: {}}}\ntrainer: null\ncheckpoint: {}\n",
        "data:\n  init_args:\n    replay:\n    sampler:\n      init_args:\n",
        "model:\n  class_path: LanguageModel\n  init_args:\n",
        "data:\n  replay:\n  sampler: {class_path: LearningProgress, init_args: null}\nmodel.network:\n",
    ):
        assert parsed(*fit, overlay=overlay) == before
    after = parsed(*fit, overlay="data:\n  replay: null\n  total_steps:\n")
    exactly(after, {"data.replay": None, "data.total_steps": None, "data.context": 16})
    assert parsed(*fit, "--data.replay", "null", "--data.total_steps", "null") == after


def test_every_notation_in_one_file_counts(parsed, fit):
    overlay = """
data.batch_size: 5
data:
  context: 24
  sampler.floor: 0.25
  init_args: {total_steps: 7, sampler: {probe_tokens: 32}}
model.network: Pampar
model.network.width: 48
trainer.max_steps: 3
trainer: {log_every_n_steps: 9, logger: false}
"""
    expected = {"data.batch_size": 5, "data.context": 24, "data.total_steps": 7, "data.vocab_size": 300}
    expected |= {"data.sampler.floor": 0.25, "data.sampler.probe_tokens": 32, "data.sampler.probe_budget": 0.5}
    expected |= {"model.network.width": 48, "model.network.preset": "v3", "trainer.logger": []}
    expected |= {"trainer.max_steps": 3, "trainer.log_every_n_steps": 9}
    exactly(parsed(*fit, "--config", "wandb", overlay=overlay), expected)


def test_a_dotted_key_changes_one_entry_of_a_mapping(parsed):
    Path("first.yaml").write_text("data: {env_kwargs: {a: 1, inner: {b: 2, c: 3}}}")
    fit = ["fit", "--config", "cartpole", "--config", "first.yaml"]
    expected = {"a": 1, "inner": {"b": 2, "c": 4}, "d": None}
    exactly(parsed(*fit, "--data.env_kwargs.inner.c", 4, "--data.env_kwargs.d", "null"), {"data.env_kwargs": expected})
    exactly(parsed(*fit, overlay="data.env_kwargs.inner.c: 4\ndata.env_kwargs.d:"), {"data.env_kwargs": expected})
    exactly(parsed(*fit, overlay="data.env_kwargs: {d: 4}"), {"data.env_kwargs": {"d": 4}})


VALUES = {
    "curriculum": {
        "seed_everything": ("1e3", 1000),
        "threads": ("1e0", 1),
        "checkpoint.every_n_train_steps": ("1.5e3", 1500),
        "checkpoint.keep": ("010", 10),
        "model.warmup_steps": ("1E6", 1_000_000),
        "model.lr": ("1e1", 10.0),
        "model.network.width": ("1.28e+2", 128),
        "data.total_steps": ("2_000", 2000),
        "data.validation_tokens": ("1.000000000000000001e18", 10**18 + 1),
        "data.context": ("1000.0", 1000),
        "data.sampler.probe_tokens": ("1e2", 100),
        "data.corpus": ("2024-01-31", "2024-01-31"),
        "data.tokenizer": ("1.10", "1.10"),
        "data.prompt": ("no", "no"),
        "data.retrain_tokenizer": ("on", True),
        "trainer.max_steps": ("1e3", 1000),
        "trainer.val_check_interval": ("1e3", 1000),
        "trainer.limit_val_batches": ("1.0", 1.0),
        "trainer.limit_test_batches": ("1000.0", 1000),
        "trainer.limit_predict_batches": ("1e-1", 0.1),
        "trainer.max_time": ("1:00:00:00", "1:00:00:00"),
    },
    "cartpole": {
        "data.total_env_steps": ("1e6", 1_000_000),
        "data.record_to": ("010", "010"),
        "data.env_kwargs": (
            "{a: 1e3, b: '010', c: 'no', d: no, e: 1:30, f: [010, 2.0, null], on: 1e-1}",
            {"a": 1000, "b": "010", "c": "no", "d": False, "e": "1:30", "f": [10, 2.0, None], "on": 0.1},
        ),
        "model.network.hidden": ("[1e2, 6.4e1]", [100, 64]),
        "trainer.max_time": ("00:12:00:00", "00:12:00:00"),
        "trainer.val_check_interval": ("1:01:30:00", "1:01:30:00"),
    },
    "reptile-toy": {
        "model.adaptation.steps": ("2.4e2", 240),
        "trainer.max_time": ("{hours: 1e1}", {"hours": 10}),
    },
    "rlvr": {"model.revision": ("1234e56", "1234e56"), "data.ids": ("[2, a]", [2, "a"]), "data.problems": ("7", "7")},
}


@pytest.mark.parametrize("recipe", VALUES)
def test_a_value_is_read_as_its_setting_asks_in_a_flag_and_in_a_file(parsed, recipe):
    values, fit = VALUES[recipe], ["fit", "--config", recipe]
    expected = {key: value for key, (_, value) in values.items()}
    if recipe == "reptile-toy":
        expected["model.adaptation"] = parsed(*fit)["model.adaptation"] | {
            "steps": expected.pop("model.adaptation.steps")
        }
    exactly(parsed(*fit, *(f"--{key}={text}" for key, (text, _) in values.items())), expected)
    exactly(parsed(*fit, overlay="".join(f"{key}: {text}\n" for key, (text, _) in values.items())), expected)


def test_keys_nulls_and_text_survive_the_way_to_a_nested_class(parsed, fit):
    schedule = ["--data.sampler", "Fixed", "--data.sampler.schedule", "{0: {no: 1, 010: 2}, 1e3: {1.10: 1}}"]
    settings = parsed(*fit, *schedule, "--data.sampler.weights", "null", "--data.prompt", "# a comment")
    exactly(parsed(*fit, "--data.corpus=~", "--data.total_steps=~"), {"data.corpus": "~", "data.total_steps": None})
    stages = {int(step): stage for step, stage in settings["data.sampler.schedule"].items()}
    assert stages == {0: {"no": 1, "010": 2}, 1000: {"1.10": 1}}
    exactly(settings, {"data.sampler.weights": None, "data.prompt": "# a comment"})
    settings = parsed("fit", "--config", "cartpole", "--data.env_kwargs.a", "1e3", "--data.env_kwargs.b", "1:30")
    exactly(settings, {"data.env_kwargs": {"a": 1000, "b": "1:30"}})


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("data.batch_size", "1.5", "whole number. Got value: 1.5"),
        ("data.total_steps", "1e-1", "whole number"),
        ("model.network.width", "1e30", "whole number. Got value: 1e30"),
        ("trainer.max_steps", "1:30", "whole number. Got value: 1:30"),
        ("model.lr", "1:30.5", "number. Got value: 1:30.5"),
        ("data.context", "yes", "whole number. Got value: yes"),
        ("trainer.val_check_interval", "0", "at least 1 batch"),
        ("trainer.max_time", "3600", "DD:HH:MM:SS"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_by_name(cli, fit, key, text, message):
    Path("mine.yaml").write_text(f"{key}: {text}")
    for mistake in ([f"--{key}", text], ["--config", "mine.yaml"]):
        error = cli(*fit, *mistake, status=2).err
        assert key in error
        assert message in error


def test_counts_times_and_text_survive_a_resume(cli, fit):
    Path("mine.yaml").write_text("data: {total_steps: 4e0, prompt: 1e3}\ntrainer:\n  max_time: 1:00:00:00\n")
    cli(*fit, "--config", "mine.yaml", "--run_dir", "run", "--trainer.max_steps", "2e0")
    assert "Finished at step 4" in cli("fit", "--run_dir", "run").err
    expected = {"data.total_steps": 4, "data.prompt": "1e3", "trainer.max_time": "1:00:00:00"}
    exactly(flatten(checkpoint_of("run")["selftaught"]["settings"]), expected)
    exactly(flatten(yaml.safe_load(Path("run/config.yaml").read_text())), expected)


@pytest.mark.parametrize(
    ("text", "time"),
    [("1-00:00:00", "01:00:00:00"), ("2-12", "02:12:00:00"), ("36:00:00", "01:12:00:00"), ("0:0:90:0", "00:01:30:00")],
)
def test_other_forms_of_time(text, time):
    assert checked({"max_time": text, "val_check_interval": text}) == {"max_time": time, "val_check_interval": time}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("val_check_interval", [0, 0.0, -1, 1.5, float("nan"), "00:00:00:00", "30:00", {"hour": 1}]),
        ("max_time", ["12:00", "2h", "-1:00:00:00", {"hours": -1}, {"days": 10**10}]),
        ("log_every_n_steps", [-1]),
        ("check_val_every_n_epoch", [0]),
        ("limit_train_batches", [0, -1]),
        ("limit_val_batches", [-1, float("inf")]),
        ("num_sanity_val_steps", [-2]),
        ("gradient_clip_val", [-1.0, float("nan")]),
        ("max_epochs", [0, -2]),
    ],
)
def test_an_impossible_trainer_argument_is_refused(name, values):
    for value in values:
        with pytest.raises(UserError, match=f"trainer.{name} is "):
            checked({name: value})


@given(st.integers(-(10**12), 10**12), st.integers(-6, 20))
def test_a_count_is_exact_or_refused(digits, exponent):
    exact = Decimal(digits).scaleb(exponent)
    for text in (f"{digits}e{exponent}", f"{digits:_}.0E{exponent:+}"):
        assert scalars.whole(text) == (int(exact) if exact == int(exact) and abs(exact) < 2**63 else None)


WORDS = st.text("0123456789_.:eE+-xob", max_size=8) | st.sampled_from(["no", "On", "true", ".inf", "2024-01-31", "="])


@given(st.lists(WORDS, max_size=20))
def test_a_word_keeps_its_spelling_and_text_stays_text(words):
    meant = [scalars.meaning(word) for word in words]
    again = load_settings(dump_yaml(meant), "words")
    assert [each if isinstance(each, str) else scalars.spelling(each) for each in again] == words
    assert json.dumps(pickle.loads(pickle.dumps(again))) == json.dumps([scalars.bare(each) for each in meant])
    assert load_settings(dump_yaml(words), "words") == yaml.safe_load(dump_yaml(words)) == words


@given(st.text("ab:.-{}[],&*<!? \n1", max_size=30))
def test_any_config_is_read_or_refused(text):
    Path("mine.yaml").write_text(text)
    try:
        layer = configs.read(Path("mine.yaml"))
    except UserError as error:
        assert "mine.yaml" in str(error)  # noqa: PT017
    else:
        assert configs.nested(layer) == layer
