"""RL on the user's own prompts: reading them, choosing among them, and rewarding their answers."""
