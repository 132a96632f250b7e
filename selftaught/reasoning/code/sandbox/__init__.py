"""Runs model-written Python where it can do no harm. Every file here but `pool.py` needs the standard library alone."""

from selftaught.reasoning.code.sandbox.pool import Outcome, Sandbox

__all__ = ["Outcome", "Sandbox"]
