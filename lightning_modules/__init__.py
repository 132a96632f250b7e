"""LightningModules, which turn a batch of experience into a loss."""

from selftaught.lightning_modules.language_model import LanguageModel

__all__ = ["LanguageModel"]
