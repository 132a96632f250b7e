# After mixing.yaml: shorter runs in which text is forgotten, which validate only where a topic's turn may end.
data: {total_steps: 200, context: 64, test_tokens: 16384, validation_tokens: 8192}
trainer: {val_check_interval: 200}
