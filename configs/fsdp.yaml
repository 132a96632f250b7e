# FSDP2: weights, gradients and optimiser state are split among the ranks. Takes devices as ddp does.
trainer:
  strategy:
    class_path: FSDP2
  devices: auto
