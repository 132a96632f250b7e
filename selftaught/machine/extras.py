"""Optional dependencies."""

import importlib.util

from selftaught.errors import UserError


def require_extra(name: str) -> None:
    """Each extra has the name of the package that it installs."""
    if importlib.util.find_spec(name) is None:
        raise UserError(f"{name} is not installed. Install it with: pip install 'selftaught[{name}]'")
