"""The command imports no heavy library that its run does not use, and a user's code cannot tell."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from selftaught.cli import imports

HEAVY = {
    *("aiohttp", "datasets", "deepspeed", "huggingface_hub", "math_verify", "matplotlib", "numba", "pandas", "peft"),
    *("pyarrow", "pygame", "scipy", "sklearn", "stable_baselines3", "tensorboard", "transformers", "wandb"),
    "torchmetrics.functional",
}
SCRIPT = """
import json, sys
from selftaught.cli.main import main

loaded = []
for sys.argv[1:] in json.loads(sys.argv[1]):
    main()
    loaded.append(list(sys.modules))
with open("loaded.json", "w") as file:
    json.dump(loaded, file)

from torchmetrics.classification import BinaryAccuracy
import pickle, torch, torchmetrics
from lightning.pytorch.core.module import Metric

assert torchmetrics.Metric is torchmetrics.metric.Metric is Metric and issubclass(BinaryAccuracy, Metric)
assert set(torchmetrics.__all__) <= vars(torchmetrics).keys() and torchmetrics.utilities.plot.__file__
metric = pickle.loads(pickle.dumps(BinaryAccuracy()))
assert metric(torch.tensor([1, 0]), torch.tensor([1, 1])) == 0.5
_, axes = metric.plot()
assert torchmetrics.MetricCollection([metric]).plot(ax=axes, together=True)[1] is axes
"""


def test_a_run_loads_no_heavy_library_and_torchmetrics_is_whole_for_whoever_asks(fit):
    cartpole = ["fit", "--config", "cartpole", "--data.num_envs", "1", "--data.rollout_steps", "8"]
    cartpole += ["--data.minibatch_size", "8", "--trainer.max_steps", "1", "--trainer.accelerator", "cpu"]
    commands = [cartpole, [*fit, "--run_dir", "a", "--trainer.max_steps", "2"], ["test", "--run_dir", "a"]]
    done = subprocess.run([sys.executable, "-c", SCRIPT, json.dumps(commands)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    after_cartpole, _, after_language = json.loads(Path("loaded.json").read_text())
    assert HEAVY.intersection(after_cartpole) == set()
    assert HEAVY.intersection(after_language) <= {"pyarrow"}  # which reads the corpus


@pytest.mark.quick
@pytest.mark.parametrize(
    "use",
    [
        "import late; assert late.X == 1",
        "from late import X",
        "from late import *; assert X == 1",
        "import late.other",
        "import late; assert 'X' in dir(late)",
        "import late; assert not hasattr(late, 'Y')",
    ],
)
def test_any_use_runs_a_package_that_was_put_off(use):
    Path("late").mkdir()
    Path("late/__init__.py").write_text("from late import part\nfrom late.part import X\n__all__ = ['X']")
    Path("late/part.py").write_text("X = 1")
    Path("late/other.py").write_text("from late import X")
    package = importlib.util.module_from_spec(importlib.util.spec_from_file_location("late", "late/__init__.py"))
    imports._run_on_first_use(package)
    del package.__path__
    sys.modules["late"] = package
    try:
        assert package.__file__
        assert "X" not in vars(package)
        exec(use, {})
        assert vars(package).keys() & {"X", "__getattr__", "__dir__"} == {"X"}
    finally:
        for name in ("late", "late.part", "late.other"):
            sys.modules.pop(name, None)
