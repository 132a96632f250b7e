"""Coding problems, the sandbox that runs their solutions, and scoring. It imports no torch."""
