"""Optional libraries."""

from __future__ import annotations

import importlib
from typing import Any

from garrison_dsl.errors import error


def require(library: str, purpose: str) -> Any:
    """The library's module. Its extra has the same name."""
    try:
        return importlib.import_module(library)
    except ImportError as problem:
        message = f"{purpose} needs the package '{library}' ({problem})"
        raise error(message, f'pip install "garrison-dsl[{library}]"') from None
