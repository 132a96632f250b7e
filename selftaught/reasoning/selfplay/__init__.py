"""Rounds of self-play: building tasks from problems, and rewarding the answers to them."""
