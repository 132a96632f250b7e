# A classifier of handwritten digits from six sources, three of them with random labels; seconds on 2 cores.
# The digits are E. Alpaydin and C. Kaynak's (UCI Machine Learning Repository), as scikit-learn ships them.
seed_everything: 0
model:
  class_path: selftaught.examples.digits.Classifier
data:
  class_path: Mixture
  init_args:
    train:
      clean_a: {class_path: &digits selftaught.examples.digits.Digits, init_args: {split: train, source: 0, sources: 6}}
      clean_b: {class_path: *digits, init_args: {split: train, source: 1, sources: 6}}
      clean_c: {class_path: *digits, init_args: {split: train, source: 2, sources: 6}}
      noisy_a: {class_path: *digits, init_args: {split: train, source: 3, sources: 6, wrong: 1.0}}
      noisy_b: {class_path: *digits, init_args: {split: train, source: 4, sources: 6, wrong: 1.0}}
      noisy_c: {class_path: *digits, init_args: {split: train, source: 5, sources: 6, wrong: 1.0}}
    # A source's held-out labels are as wrong as its others, so nothing tells the sampler which sources are clean.
    val:
      clean_a: {class_path: *digits, init_args: {split: val, source: 0, sources: 6}}
      clean_b: {class_path: *digits, init_args: {split: val, source: 1, sources: 6}}
      clean_c: {class_path: *digits, init_args: {split: val, source: 2, sources: 6}}
      noisy_a: {class_path: *digits, init_args: {split: val, source: 3, sources: 6, wrong: 1.0}}
      noisy_b: {class_path: *digits, init_args: {split: val, source: 4, sources: 6, wrong: 1.0}}
      noisy_c: {class_path: *digits, init_args: {split: val, source: 5, sources: 6, wrong: 1.0}}
    test:
      digits: {class_path: *digits, init_args: {split: test}}
    batch_size: 32
    total_steps: 400
    sampler:
      class_path: LearningProgress
trainer:
  log_every_n_steps: 10
  val_check_interval: 100
# What `selftaught throughput` tries.
throughput:
  grid:
    trainer.accelerator: [cpu, cuda, mps]
    threads: [1, all]
    data.batch_size: [32, 128]
