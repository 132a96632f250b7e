# After a Block Blast recipe: one step that leaves the first weights as they are.
model: {lr: 0}
data: {total_env_steps: 512}
