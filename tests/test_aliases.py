"""Released forms that no signature shows: SelfPlay's flat settings in their order, and a Request as a tuple."""

import ast
import pickle
import sys
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.cli import LightningCLI

from selftaught import UserError
from selftaught.cli import configs
from selftaught.cli.parser import Parsed
from selftaught.datamodules import SelfPlay
from selftaught.files.class_paths import describe
from selftaught.reasoning import Building, Evaluating, Grading, Measuring, Request
from selftaught.run import settings

pytestmark = pytest.mark.quick
RELEASED = (
    "SelfPlay(problems='starter', count=10, skip=0, ids=None, tasks_from=None, rounds=30, programs=4, input_rounds=3, "
    "inputs_per_round=5, tasks=None, measurements=5, measure_temperature=0.05, evaluate_tasks=True, style='brief', "
    "temperature=1.0, max_prompt_tokens=1024, max_new_tokens=256, samples=4, batch_size=24, rollout_size=None, "
    "epochs=1, reward='correctness', agreement_weight=0.5, partial_credit=False, timeout=10.0, sandbox=None, "
    "keep_every_n_rounds=5, eval_samples=8, eval_temperature=None, eval_max_new_tokens=None, samples_to=None, "
    "debug=False)"
)
DEFAULTS = {each.arg: each.value.value for each in ast.parse(RELEASED).body[0].value.keywords}
FLAT = {"programs": 0, "input_rounds": 1, "inputs_per_round": 2, "measurements": 3, "measure_temperature": 0.4}
FLAT |= {"evaluate_tasks": False, "reward": "format", "agreement_weight": 0.1, "partial_credit": True, "timeout": 6.0}
FLAT |= {"eval_samples": 7, "eval_temperature": 0.0, "eval_max_new_tokens": 9, "samples_to": "010", "epochs": 11}
GROUPED = {
    "building": Building(0, 1, 2),
    "measuring": Measuring(3, 0.4, False),
    "grading": Grading("format", 0.1, True, 6.0),
    "evaluating": Evaluating(7, 0.0, 9, "010"),
    "epochs": 11,
}


def effect(data):
    return {name: value for name, value in vars(data).items() if name[0] != "_" and name != "sandbox"}


def parsed(*layers, flags=()):
    return Parsed("fit", [configs.read(configs.find("rlvr")), *layers], list(map(str, flags)), Path("run"))


def test_a_script_gives_them_by_name_or_by_position():
    assert effect(SelfPlay(*DEFAULTS.values())) == effect(SelfPlay())
    made = [SelfPlay(**GROUPED), SelfPlay(**FLAT), SelfPlay(*(DEFAULTS | FLAT).values())]
    assert effect(made[0]) == effect(made[1]) == effect(made[2]) != effect(SelfPlay())
    stored = [settings.as_stored({"data": describe(each)}, {}) for each in made]
    assert stored[0] == stored[1] == stored[2]
    with pytest.raises(TypeError, match="program"):
        SelfPlay(program=1)


def test_the_later_of_two_names_wins_in_files_and_flags():
    flags = [f"--data.{name}={value}" for name, value in FLAT.items()]
    assert parsed(flags=flags).settings() == parsed({"data": FLAT}).settings()
    assert parsed(flags=flags).datamodule.plan.measuring == GROUPED["measuring"]
    later = parsed({"data": FLAT}, flags=["--data.building.programs", 5, "--data.eval_temperature", "null"])
    assert later.datamodule.plan.building == Building(5, 1, 2)
    assert later.datamodule.eval_temperature == 0.8
    assert parsed({"data": {"programs": 9}}).datamodule.plan.building == Building(9, 1, 6)
    assert not FLAT.keys() - {"epochs"} & later.settings()["data"]["init_args"].keys()
    with pytest.raises(UserError, match="another name"):
        parsed({"data": {"programs": 1, "building": {"programs": 2}}})


def test_a_change_to_a_run_with_flat_settings_is_noticed():
    before = {"data": {"class_path": "selftaught.datamodules.SelfPlay", "init_args": DEFAULTS | FLAT}}
    parts = {"data": SelfPlay}
    assert not settings.differences(before, {"data": describe(SelfPlay(**GROUPED))}, parts)
    after = {"data": describe(SelfPlay(**GROUPED | {"building": Building(8, 1, 2)}))}
    assert "'programs': 8" in settings.differences(before, after, parts)


def test_a_request_still_unpacks_into_six_and_keeps_its_top_p():
    request = Request([1], 2, 3, 1.0, (), 4, 0.5)
    assert tuple(request) == ([1], 2, 3, 1.0, (), 4)
    assert pickle.loads(pickle.dumps(request._replace(seed=5))).top_p == 0.5


class Narrow(SelfPlay):
    def __init__(self, programs: int = 1, **others):
        self.told = others["timeout"]
        super().__init__(programs=programs + 1, **others)


def test_lightningcli_and_a_subclass_take_the_flat_names(monkeypatch):
    data = {"class_path": "selftaught.datamodules.SelfPlay", "init_args": FLAT | {"samples_to": "x"}}
    Path("plain.yaml").write_text(yaml.safe_dump({"model": "selftaught.lightning_modules.RLVR", "data": data}))
    monkeypatch.setattr(sys, "argv", ["main.py", "--config", "plain.yaml"])
    assert LightningCLI(run=False).datamodule.plan == SelfPlay(**GROUPED).plan
    layer = {"data": {"class_path": f"{__name__}.Narrow", "init_args": {"programs": 3, "timeout": 2}}}
    own = parsed(layer).datamodule
    assert (own.plan.building.programs, own.timeout, own.told) == (4, 2, 2)
    now = parsed(layer, flags=["--data.eval_samples", 3]).settings()
    before = now | {"data": layer["data"] | {"init_args": DEFAULTS | layer["data"]["init_args"]}}
    assert not settings.differences(before, now, {"data": own})
    assert "timeout" in settings.differences(
        before, parsed(layer, flags=["--data.timeout", 3]).settings(), {"data": own}
    )
