# Sample answers from a running vLLM server, for the recipes of RLVR; give its address as --model.generator.url.
model:
  generator:
    class_path: VLLM
    init_args: {url: "http://127.0.0.1:8000"}
# In place of a recipe's own grid, which tries the settings of Batched.
throughput:
  grid:
    model.generator.concurrency: [64, 256]
