#!/bin/bash
# Starts a vLLM server and trains with it. The first argument is the model, and the others are those of `selftaught fit`:
#
#   selftaught prepare --config grpo --model.name MODEL
#   sbatch --ntasks-per-node 3 --gpus-per-node 4 --time 4:00:00 vllm.sbatch MODEL --config grpo --run_dir runs/a
#
# Ask for one task for each GPU that trains. The server takes the first node's other GPUs, and listens on that node
# alone. VLLM names the `vllm` command of its own environment, and SERVER_FLAGS adds flags to it.
#SBATCH --job-name=selftaught
#SBATCH --ntasks-per-node=1
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu
model=${1:?Give the model, and then the arguments of selftaught fit.}
shift

export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
if [ -n "${SLURM_CPUS_PER_TASK:-}" ]; then
    export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
fi
port=${SERVER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
server_log=vllm-$SLURM_JOB_ID.log

IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES:-}"
spare=("${gpus[@]:$SLURM_NTASKS_PER_NODE}")
if [ ${#gpus[@]} -gt 0 ] && [ ${#spare[@]} -eq 0 ]; then
    echo "No GPU is left for vLLM. Ask for more GPUs than tasks on each node." >&2
    exit 2
fi

CUDA_VISIBLE_DEVICES=$(IFS=,; echo "${spare[*]:-}") VLLM_ALLOW_RUNTIME_LORA_UPDATING=True VLLM_SERVER_DEV_MODE=1 \
    "${VLLM:-vllm}" serve "$model" --host 127.0.0.1 --port "$port" --logprobs-mode processed_logprobs \
    --enable-lora --max-lora-rank 64 --tensor-parallel-size $((${#spare[@]} ? ${#spare[@]} : 1)) ${SERVER_FLAGS:-} \
    >>"$server_log" 2>&1 &
server=$!
trap 'kill $server 2>/dev/null || true' EXIT

until curl --silent --fail --noproxy '*' --max-time 10 "http://127.0.0.1:$port/health"; do
    if [ $? -eq 127 ] || ! kill -0 $server 2>/dev/null; then
        echo "vLLM did not start, or curl is missing. See $server_log." >&2
        exit 1
    fi
    sleep 2
done

srun --kill-on-bad-exit=1 selftaught fit --run_dir "runs/job-$SLURM_JOB_ID" "$@" --config vllm \
    --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" \
    --model.name "$model" --model.generator.url "http://127.0.0.1:$port"
