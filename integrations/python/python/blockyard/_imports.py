"""Optional dependencies. Each is imported only for a value that needs it."""

import importlib
import sys
from typing import Any


def import_optional(module: str) -> Any:
    try:
        return sys.modules.get(module) or importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this value needs {module}: pip install {module}") from error


def is_subclass(value_type: type, module: str, name: str) -> bool:
    """Whether `value_type` derives from `module.name`. If so, the module is imported already."""
    return issubclass(value_type, getattr(sys.modules.get(module), name, ()))
