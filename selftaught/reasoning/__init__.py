"""Reinforcement learning from verifiable rewards on code, in plain Python and PyTorch.

The names load when first used, so that scoring starts without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
