# A character-level decoder for one text file, tested on its last tenth; seconds on 2 cores.
seed_everything: 0
model:
  class_path: LanguageModel
  init_args:
    network:
      class_path: Decoder
      init_args:
        width: 64
        layers: 2
        heads: 4
        hidden: 160
        # These three help a run of a few hundred steps to learn from the characters just before.
        tie_embeddings: false
        rotary_base: 100
        attention_bias: true
    optimizer: muon
    lr: 0.019
    weight_decay: 0.05
    betas: [0.8, 0.95]  # so short a run gains from a short memory
    warmup_steps: 10
    decay_fraction: 0.7
data:
  class_path: Curriculum
  init_args:
    tokenizer: characters
    context: 64
    batch_size: 24
    total_steps: 270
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
