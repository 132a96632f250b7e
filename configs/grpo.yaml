# GRPO with SmolLM2-135M-Instruct, on generated questions or your --data.prompts and --data.reward; minutes on 2 cores.
seed_everything: 0
model:
  class_path: RLVR
  init_args:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    lora: {rank: 16, alpha: 32}
    estimator: grpo
    lr: 0.0003
    # A run is only a few dozen steps, so momentum must not lag.
    betas: [0.5, 0.99]
    generator:
      class_path: Batched
data:
  class_path: Prompts
  init_args:
    # A tenth of these is held out for validation, and another for testing.
    prompts: selftaught.examples.questions.prompts
    reward: exact_match
    total_steps: 60
    batch_size: 16
    samples: 16
    # The questions' answers are a few digits. Raise it for yours.
    max_new_tokens: 32
    # It chooses among the values of `data_source`, or of --data.group_field, and otherwise among single prompts.
    sampler:
      class_path: Learnability
trainer:
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  val_check_interval: 30
checkpoint:
  every_n_train_steps: 15
# What `selftaught throughput` tries.
throughput:
  grid:
    trainer.accelerator: [cpu, cuda, mps]
    threads: [1, all]
    model.generator.prompts: [4, 32]
