# The default recipe at length, on the first 20 MBPP+ problems; half an hour on 2 cores, and 11 GB of memory.
seed_everything: 0
model:
  class_path: RLVR
  init_args:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    lora: {rank: 16, alpha: 32}
    estimator: grpo
    lr: 0.0005
    betas: [0.5, 0.99]
    generator:
      class_path: Batched
data:
  class_path: SelfPlay
  init_args:
    problems: mbpp
    count: 20
    rounds: 2
    building: {programs: 2, input_rounds: 1, inputs_per_round: 6}
    tasks: {solve: 4, induction: 1, deduction: 2, abduction: 1}
    measuring: {samples: 1}
    style: brief
    temperature: 0.8
    max_prompt_tokens: 512
    max_new_tokens: 80
    # A problem teaches nothing until one sample passes, which for most is rare.
    samples: 24
    rollout_size: 21
    batch_size: 3
    grading: {timeout: 1.0}
    keep_every_n_rounds: 1
trainer:
  gradient_clip_val: 1.0
  log_every_n_steps: 1
checkpoint:
  every_n_train_steps: 10
# What `selftaught throughput` tries.
throughput:
  grid:
    trainer.accelerator: [cpu, cuda, mps]
    threads: [1, all]
    model.generator.prompts: [1, 32]
  # A few rollouts on a few problems, without the phases that only report.
  shorten: {data.count: 3, data.measuring.samples: 0, data.measuring.tasks: false, data.rollout_size: 6}
