# Data parallelism over every GPU, or over CPU processes with --trainer.accelerator cpu --trainer.devices 2.
trainer:
  strategy: ddp
  devices: auto
