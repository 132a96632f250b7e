"""Which point is fastest is the machine's affair, so nothing here depends on it."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from selftaught import UserError
from selftaught.callbacks import stopwatch
from selftaught.cli import configs, throughput
from selftaught.cli.grids import read_grid
from selftaught.cli.parser import Parsed
from selftaught.run import loop

RECIPES = [name for name, path in configs.bundled().items() if "data" in configs.read(path)]


@pytest.mark.usefixtures("quick_starts")
def test_points_are_ranked_and_marked_and_the_first_becomes_an_overlay(cli, fit):
    out = cli(
        "throughput", *fit[1:], "--seconds", 0.1, "--grid", "data.batch_size=0,3,24", "--grid", "threads=1,9999"
    ).out
    head, *rows = (line.split(maxsplit=4) for line in out.splitlines())
    assert head == ["data.batch_size", "threads", "tokens/s", "ratio"]
    assert out.splitlines()[-1].split(maxsplit=2) == [
        "0",
        "1",
        "failed: batch_size is 0; set it to a number of at least 1.",
    ]
    assert {row[0]: row[4:] for row in rows[:3]} == {
        "-": ["as it is"],
        "3": [],
        "24": ["changes learning: data.batch_size"],
    }
    rates = [float(row[2].replace(",", "")) for row in rows[:3]]
    assert rates == sorted(rates, reverse=True)
    assert not Path("runs").exists()
    assert ("# changes learning" in Path("fastest.yaml").read_text()) == (rows[0][0] == "24")
    cli(*fit, "--config", "fastest.yaml", "--trainer.max_steps", 1, "--run_dir", "run")
    assert configs.read(Path("run/config.yaml"))["data"]["init_args"]["batch_size"] == int(rows[0][0].replace("-", "3"))


def test_the_stopwatch_times_whole_cycles_after_a_slow_start(monkeypatch):
    """A rollout of 100 takes 4 seconds and its three steps one each. The first rollout takes far longer."""
    clock, data = [0.0], SimpleNamespace(consumed={"env_steps": 0})
    trainer = SimpleNamespace(datamodule=data, is_global_zero=True, world_size=1, default_root_dir=".", global_step=0)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(loop, "ends_step", lambda trainer: True)
    watch = stopwatch.Stopwatch(20)

    def train():
        for step in range(100):
            clock[0] += 1 + (step % 3 == 0) * (4 if step else 90)
            data.consumed["env_steps"] += 100 * (step % 3 == 0)
            watch.on_train_batch_end(trainer, SimpleNamespace(device=torch.device("cpu")))

    with pytest.raises(SystemExit):
        train()
    assert json.loads(Path(stopwatch.FILE).read_text())["rate"] == pytest.approx(100 / 7)


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_ships_a_grid_of_real_settings(name):
    layer = configs.read(configs.find(name))
    grid = read_grid([layer], [])
    assert "grid" in layer["throughput"]
    flags = throughput._as_flags(grid.shorten | grid.points[-1] | {"trainer.accelerator": "cpu"})
    assert Parsed("fit", [layer], flags, Path("unused")).datamodule is not None


@pytest.mark.parametrize(
    ("layer", "flags", "message"),
    [
        ({"throughput": {"gird": {}}}, [], "takes `grid`"),
        ({}, ["data.batch_size"], "a setting and its values"),
        ({}, ["threads=9999"], "none of the grid's values"),
        ({"throughput": {"grid": dict.fromkeys("abcdefghij", [1, 2])}}, [], "1,024 points"),  # noqa: RUF024
    ],
)
def test_a_bad_grid_is_refused(layer, flags, message):
    with pytest.raises(UserError, match=message):
        read_grid([layer], flags)


def test_a_users_file_is_not_overwritten(cli):
    Path("fastest.yaml").write_text("threads: 3\n")
    assert "did not write it" in cli("throughput", "--config", "cartpole", status=2).err
