# A character-level decoder for one text file, tested on its last tenth; seconds on 2 cores.
seed_everything: 0
model:
  class_path: LanguageModel
  init_args:
    network:
      class_path: Decoder
      init_args: {width: 64, layers: 2, heads: 2}
    optimizer: muon
    lr: 0.01
    warmup_steps: 10
    decay_fraction: 0.6
data:
  class_path: Curriculum
  init_args:
    tokenizer: characters
    context: 64
    batch_size: 24
    total_steps: 500
    test_fraction: 0.1
    validation_tokens: 8192
trainer:
  gradient_clip_val: 1.0
  log_every_n_steps: 20
# What `selftaught throughput` tries.
throughput:
  grid:
    trainer.accelerator: [cpu, cuda, mps]
    threads: [1, all]
    data.batch_size: [12, 24, 96]
