"""What answers that ignore the question score on the test prompts of the recipe `grpo`. They are chosen on those."""

from collections import Counter

from common import recipe

prompts = recipe("grpo", "runs/unused").datamodule.sets.held("test")
answer, right = Counter(each.columns["answer"] for each in prompts).most_common(1)[0]
print(f"Always {answer}: {right / len(prompts):.1%} of {len(prompts)}")
kinds = {each.columns["data_source"] for each in prompts}
counts = (Counter(each.columns["answer"] for each in prompts if each.columns["data_source"] == kind) for kind in kinds)
print(f"The best answer for each kind: {sum(max(each.values()) for each in counts) / len(prompts):.1%}")
