"""Keep compiled code on disk, for the next process. Whatever is wrong with the cache only costs a compilation.

Each entry is one file, named by a digest of all that its code depends on, so different processors and
versions can share a folder. Numba's own cache numbers its files through an index, on which such
processes race, and it notices changes to a function's own source file only.
"""

import hashlib
import os
import pickle
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba import config
from numba.core.registry import cpu_target
from numba.misc.appdirs import user_cache_dir

_PACKAGE = Path(__file__).parents[3]
# The settings of Numba that change the code it makes.
_SETTINGS = "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "USING_SVML", "BOUNDSCHECK", "DEBUGINFO_DEFAULT"
# Of a digest in hexadecimal, for a folder and for a file. Windows ends a whole path at 260 characters.
NAME_LENGTH = 20


def load(key: str) -> Any:
    """What was saved for `key`, or None if it is missing or damaged."""
    with suppress(OSError):
        path = _path(key)
        checksum, _, data = path.read_bytes().partition(b"\n")
        if checksum == _checksum(path, data):
            _log("loaded from", path)
            return pickle.loads(data)
    return None


def save(key: str, value: Any) -> None:
    """Other processes see the whole entry or none. If it cannot be written, it is not kept."""
    with suppress(OSError):
        path, data = _path(key), pickle.dumps(value)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(uuid.uuid4().hex[:NAME_LENGTH])
        try:
            draft.write_bytes(_checksum(path, data) + b"\n" + data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        _log("saved to", path)


def sources() -> list[Path]:
    """All that the compiled code is made from. The launchers only run it."""
    kernels = [path for path in (_PACKAGE / "kernels/cpu").rglob("*.py") if path.parent.name != "launch"]
    records = [path for path in (_PACKAGE / "problem").iterdir() if path.suffix == ".py"]  # it raises in an archive
    return [*sorted(kernels), *sorted(records)]


def _path(key: str) -> Path:
    """Never inside the package, where an uninstall would leave it behind."""
    if config.CACHE_DIR:
        root = Path(config.CACHE_DIR, "torchlinreg")
    elif not (root := Path(user_cache_dir("torchlinreg", appauthor=False))).is_absolute():
        raise FileNotFoundError("the user has no home folder")
    return root / _build_digest() / _digest(key.encode())


@cache
def _build_digest() -> str:
    """Of the processor, the compiler and the sources."""
    processor = cpu_target.target_context.codegen().magic_tuple()
    versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
    settings = [getattr(config, name) for name in _SETTINGS]
    return _digest(repr((processor, versions, settings)).encode(), *(path.read_bytes() for path in sources()))


def _checksum(path: Path, data: bytes) -> bytes:
    """It covers the name too, so that a sound file in the wrong place is not taken."""
    return _digest(*map(os.fsencode, path.parts[-2:]), data).encode()


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:NAME_LENGTH]


def _log(event: str, path: Path) -> None:
    if config.DEBUG_CACHE:
        print(f"[cache] data {event} {str(path)!r}")
