# After the recipe curriculum-pretrained: a run that one core can afford, with probes small enough to come every five steps.
model:
  network: {class_path: Pretrained, init_args: {name: distilbert/distilgpt2}}
  warmup_steps: 5
data:
  total_steps: 40
  context: 64
  batch_size: 3
  validation_fraction: 0.05
  test_fraction: 0.1
  validation_tokens: 64
  test_tokens: 1024
  sampler: {class_path: LearningProgress, init_args: {probe_tokens: 64, probe_budget: 0.2}}
trainer:
  accelerator: cpu
  precision: bf16-mixed
