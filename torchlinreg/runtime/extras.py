"""The optional dependencies, which are imported on first use."""

import importlib
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say which extra of `pyproject.toml` brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {module.partition('.')[0]}, which comes with the extra '{extra}'; "
            f'run pip install ".[{extra}]" in a clone of torchlinreg',
            name=error.name,
        ) from error
