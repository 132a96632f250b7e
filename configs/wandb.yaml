# Also log to Weights & Biases (needs the wandb extra); WANDB_MODE=offline keeps it in the run directory.
trainer:
  logger:
    - class_path: Wandb
      init_args: {run_dir: "{run_dir}"}
