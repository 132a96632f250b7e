from .afterstate import Afterstate as Afterstate
from .convolutional import Convolutional as Convolutional

__all__: list[str]
