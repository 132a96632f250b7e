# Also log to TensorBoard, in the run's tensorboard/ folder (needs the tensorboard extra).
trainer:
  logger:
    - class_path: TensorBoardLogger
      init_args: {save_dir: "{run_dir}", name: tensorboard, version: "", default_hp_metric: false}
