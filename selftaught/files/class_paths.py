"""Objects as a config holds them: a `class_path`, and `init_args` that are primitives."""

from typing import Any, Self


class Recorded:
    """Remembers its constructor's arguments, so that a checkpoint or a config can say how to make it again."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        vars(made)["_arguments"] = (args, kwargs)
        return made
