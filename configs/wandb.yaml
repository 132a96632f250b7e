# Also log to Weights & Biases (needs the wandb extra); WANDB_MODE=offline keeps it in the run directory.
trainer:
  logger:
    - class_path: WandbLogger
      init_args: {save_dir: "{run_dir}", project: selftaught}
