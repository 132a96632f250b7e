"""`make test-vllm`: training against the real vLLM on the CPU. Its name keeps it out of `make test`."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import cluster
import pytest
from cluster import slurm, wait_for
from support import checkpoint_of
from test_vllm import column, fit_with
from tiny_models import untrained

from selftaught.files import hub
from selftaught.reasoning.policy.model import Policy
from selftaught.reasoning.policy.vllm_server import Fault, Server

ROOT = Path(__file__).parents[1]
COMMAND = str(ROOT / ".venv-vllm/bin/vllm")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_A_CPU = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
CPU_FLAGS = "--dtype float32 --max-model-len 512 --enforce-eager"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    hub.download(MODEL, None)
    [port], log = cluster.free_ports(1), tmp_path_factory.mktemp("vllm") / "log"
    command = [COMMAND, "serve", MODEL, "--host", "127.0.0.1", "--port", str(port), *CPU_FLAGS.split()]
    command += ["--enable-lora", "--max-lora-rank", "16", "--logprobs-mode", "processed_logprobs"]
    updating = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True", "VLLM_SERVER_DEV_MODE": "1", "HF_HUB_OFFLINE": "1"}
    server, options = Server(f"http://127.0.0.1:{port}", 10, 1), {"env": os.environ | ON_A_CPU | updating}

    def is_ready():
        assert process.poll() is None, log.read_text()
        with suppress(Fault):
            return server.cards()

    with (
        log.open("w") as out,
        subprocess.Popen(command, stdout=out, stderr=out, start_new_session=True, **options) as process,
    ):
        try:
            wait_for(is_ready, log.read_text, 900)
            yield server.url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def fit(url):
    return [*fit_with(MODEL, url), "--model.generator.retries", 0]


def shown(capfd, what, gaps):
    with capfd.disabled():
        print(f"\nrollout/log_prob_gap with {what}:", *(f"{gap:.1e}" for gap in gaps))
    return gaps


# Full weights come first, so the adapters also show that the server got its own weights back.
@pytest.mark.parametrize(
    ("kind", "flags"), [("full weights", ["--model.lora", "null"]), ("adapters", ["--data.top_p", 0.9])]
)
def test_the_gap_stays_small_as_the_weights_move(cli, fit, capfd, kind, flags):
    cli(*fit, *flags, "--run_dir", "a")
    gaps = shown(capfd, kind, column("a"))
    assert len(gaps) == 3
    assert max(gaps) < 1e-3
    assert min(column("a", "train/grad_norm")) > 0


def test_a_stale_adapter_breaks_the_gap_and_stops_the_run(cli, fit, capfd, monkeypatch):
    save = Policy.save_adapter

    def always_the_first(policy, folder, weights):
        if not Path("first").exists():
            save(policy, Path("first"), weights)
        shutil.copytree("first", folder, dirs_exist_ok=True)

    monkeypatch.setattr(Policy, "save_adapter", always_the_first)
    assert "other weights than ours" in cli(*fit, "--run_dir", "a", status=2).err
    assert checkpoint_of("a")["global_step"] == 1
    cli("fit", "--run_dir", "a", "--model.generator.max_gap", 100, "--trainer.max_steps", 2)
    fresh, stale = shown(capfd, "a stale adapter", column("a"))
    assert fresh < 1e-3 < stale


@pytest.mark.skipif(bool(cluster.MISSING), reason=f"{cluster.MISSING} is not installed; see the README")
def test_the_slurm_script_starts_both(capfd):
    model = untrained(Path("model").absolute(), hidden_size=128, initializer_range=0.1)
    os.environ.update(ON_A_CPU, VLLM=COMMAND, SERVER_FLAGS=CPU_FLAGS, SERVER_PORT=str(*cluster.free_ports(1)))
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with cluster.two_nodes():
        script = [ROOT / "configs/vllm.sbatch", model, *fit_with(model, "http://127.0.0.1")[1:], "--run_dir", "a"]
        job = slurm("sbatch", "--parsable", "--nodes", 2, "--output", "job.out", *script)

        def story():
            return "".join(path.read_text() for path in (*Path().glob("*.log"), *Path().glob("job.out")))

        wait_for(lambda: not slurm("squeue", "-h"), story, 1200)
        assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", job), story()
    assert max(shown(capfd, "two nodes", column("a"))) < 1e-3
