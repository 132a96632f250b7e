"""Block Blast: the game, and networks that play it. Importing the game alone loads no torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
