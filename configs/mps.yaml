# Apple silicon's GPU.
trainer:
  accelerator: mps
  devices: 1
