# After grpo: any number is rewarded. Accuracy is still reported, as rewards/exact_match.
data:
  reward:
    - exact_match
    - {class_path: selftaught.rewards.Pattern, init_args: {pattern: '^\d+$'}}
  reward_weights: [0, 1]
