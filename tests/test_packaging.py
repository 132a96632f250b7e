import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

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


def test_domain_code_imports_no_lightning():
    domain = "selftaught.language, selftaught.rl.protocols, selftaught.blockblast.afterstate, "
    domain += "selftaught.reasoning.rounds, selftaught.reasoning.task_files, selftaught.unroll.search"
    script = f"import sys, {domain}; assert 'lightning' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
