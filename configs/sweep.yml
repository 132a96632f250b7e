# A W&B sweep, here of CartPole. Each trial gets a run directory of its own under runs/.
#
#   selftaught configs sweep > sweep.yaml
#   wandb sweep sweep.yaml
method: bayes
run_cap: 20
metric: {name: eval/return_mean, goal: maximize}
parameters:
  model.lr: {distribution: log_uniform_values, min: 0.0001, max: 0.01}
  data.epochs: {values: [2, 4, 8]}
command: [selftaught, fit, --config, cartpole, --config, wandb, "${args}"]
