"""What earlier releases stored still opens, whole."""

import json
import platform
import shutil
from pathlib import Path

import pytest
import torch
from c_programs import needs
from stored import STORED
from support import checkpoint_of, rows_of

import selftaught
from selftaught.run.checkpoints import FORMAT_VERSION
from selftaught.unroll.store import Store

RUNS = [
    pytest.param("curriculum", marks=pytest.mark.quick),
    "ppo",
    pytest.param("reptile", marks=pytest.mark.quick),
    pytest.param("rlvr", marks=[pytest.mark.quick, pytest.mark.sandbox]),
    pytest.param("unroll", marks=needs("clang-19", "llvm-mca-19")),
]


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), autouse=True)
def stored(request, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / f"format-{request.param}", "stored", symlinks=True))


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_as_it_would_have_gone_on(cli, name):
    before, rows = checkpoint_of(name), rows_of(name)
    torch.testing.assert_close(selftaught.load(name).state_dict(), before["state_dict"], rtol=0, atol=0)
    step = before["global_step"]
    assert f"from step {step}" in cli("fit", "--run_dir", name, "--trainer.max_steps", step + 2).err
    assert checkpoint_of(name)["global_step"] == step + 2
    now = [{key: cell for key, cell in row.items() if cell} for row in rows_of(name)]
    assert now[:step] == [{key: cell for key, cell in row.items() if cell} for row in rows]
    assert now[-1].keys() >= now[0].keys() & {"epoch", "train/loss", "train/lr"}
    # The second step's figures depend on the stored weights, optimiser, schedule and experience alike.
    for key, value in json.loads(Path("two-steps-on.json").read_text())[name].items():
        assert float(now[-1][key]) == pytest.approx(value, rel=1e-3, abs=1e-6), key


@pytest.mark.quick
def test_a_stored_measurement_is_found(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "example")
    assert Store("store").remember("times", "key", "search", pytest.fail) == {"seconds": [[0.5, 0.25]]}
