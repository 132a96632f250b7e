import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = ("lightning_modules", "datamodules", "callbacks", "configs")


def test_the_wheel_holds_every_source_file_and_runs_beside_a_users_callbacks_module(fit):
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs")
    shutil.copytree(ROOT, "source", symlinks=True, ignore=litter)
    subprocess.run([sys.executable, "-m", "build", "--outdir", "dist", "source"], check=True, capture_output=True)
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if "dist-info" not in name}
        wheel.extractall("installed")
    files = [path for top in ("selftaught", *FOLDERS) for path in Path("source", top).rglob("*") if path.is_file()]
    expected = {"selftaught/" + str(path.relative_to("source")).removeprefix("selftaught/") for path in files}
    assert packed == expected

    Path("callbacks.py").write_text("from lightning.pytorch import Callback\nclass Mine(Callback): pass\n")
    script = "import sys; sys.path.insert(0, 'installed'); from selftaught.cli import main; print(main); main.main()"
    command = [sys.executable, "-c", script, *fit, "--trainer.callbacks", "callbacks.Mine"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "installed/selftaught" in result.stdout
    assert "Finished" in result.stderr


@pytest.mark.parametrize("extra", ["wandb", "tensorboard", "deepspeed"])
def test_a_missing_extra_names_the_command_that_installs_it(cli, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    said = cli("fit", "--config", "cartpole", "--config", extra, status=2).err
    assert said.strip().endswith(f"pip install 'selftaught[{extra}]'")
    assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()
