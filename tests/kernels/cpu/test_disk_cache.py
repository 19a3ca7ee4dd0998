"""The cache of compiled kernels is never wrong, and never a reason to fail. A tiny kernel stands in for the others."""

import ctypes
import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite
import numba
import pytest
from numba import config
from numba.core.registry import cpu_target

from tests.test_layers import PACKAGE, imported
from torchlinreg.kernels.cpu.simd import disk_cache, stage


def triple(number: int) -> int:
    return 3 * number


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "cache"))
    yield tmp_path / "cache"
    disk_cache._build_digest.cache_clear()


@pytest.fixture
def compiles(monkeypatch):
    """A function that gets the tiny kernel, checks it, and says whether it had to be compiled."""
    compiled, cfunc = [], stage.cfunc
    monkeypatch.setattr(stage, "cfunc", lambda *a, **k: compiled.append(True) or cfunc(*a, **k))

    def get():
        compiled.clear()
        disk_cache._build_digest.cache_clear()
        assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(stage.entry_point(triple))(5) == 15
        return bool(compiled)

    return get


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "zeros": lambda data: bytes(len(data)),
    "one bit": lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_replaced(folder, compiles, damage):
    assert compiles() and not compiles()
    (path,) = files(folder)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert compiles() and not compiles()


def test_a_sound_entry_under_another_name_is_not_taken(folder):
    disk_cache.save("first", 1), disk_cache.save("second", 2)
    shutil.copy(disk_cache._path("first"), disk_cache._path("second"))
    assert (disk_cache.load("first"), disk_cache.load("second")) == (1, None)


@pytest.mark.parametrize("change", ["processor", "numba", "llvmlite", "setting"])
def test_builds_share_a_folder_but_no_code(compiles, change):
    assert compiles()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*{
            "processor": (cpu_target.target_context.codegen(), "magic_tuple", lambda: ("other", "generic", "")),
            "numba": (numba, "__version__", "0.1"),
            "llvmlite": (llvmlite, "__version__", "0.1"),
            "setting": (config, "BOUNDSCHECK", 1),
        }[change])  # fmt: skip
        assert compiles() and not compiles()
    assert not compiles()


def test_an_edit_of_anything_that_a_kernel_imports_is_noticed(tmp_path, monkeypatch):
    copy = shutil.copytree(PACKAGE, tmp_path / "package", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(disk_cache, "_PACKAGE", copy)
    kernels = [path for path in (PACKAGE / "kernels/cpu").rglob("*.py") if path.parent.name != "launch"]
    # The back end's `__init__` only launches. The last parts of an imported name may be no module.
    names = {
        tuple(name[1:end])
        for path in kernels
        if path.stem != "__init__"
        for name in imported(path)
        for end in (-1, None)
        if name[0] == "torchlinreg"
    }
    files = (copy / f"{'/'.join(name)}{end}.py" for name in names for end in ("", "/__init__"))
    modules = {path for path in files if path.exists() and path.parent != copy}
    assert {copy / "problem/solution.py", copy / "kernels/cpu/dense/record.py"} <= modules
    for path in modules | {copy / path.relative_to(PACKAGE) for path in kernels}:
        before = disk_cache._build_digest.__wrapped__()
        path.write_bytes(path.read_bytes() + b"\n")
        assert disk_cache._build_digest.__wrapped__() != before, path


def test_a_full_disk(folder, compiles):
    def write_some(path, data):
        path.write_text("the start")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_some)
        assert compiles() and not files(folder)
    assert compiles() and not compiles()


def test_a_file_in_place_of_the_folder(folder, compiles):
    folder.touch()
    assert compiles() and compiles()


def test_sources_that_cannot_be_read(tmp_path, folder, compiles, monkeypatch):
    monkeypatch.setattr(disk_cache, "_PACKAGE", tmp_path / "archive.zip")
    assert compiles() and not files(folder)


def test_writers_and_readers_at_once(folder):
    def save_and_load(number):
        disk_cache.save("key", bytes([number]) * 100_000)
        return len(set(disk_cache.load("key")))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_load, range(40))) == {1}
    assert len(files(folder)) == 1


def test_paths_are_short_and_outside_the_package(folder, monkeypatch):
    assert len(os.path.relpath(disk_cache._path("a long variant " * 50), folder)) < 60
    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    path = disk_cache._path("key")
    assert path.is_relative_to(Path.home()) and not path.is_relative_to(PACKAGE)


def test_without_a_home_nothing_is_left_in_the_working_directory(tmp_path, compiles, monkeypatch):
    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.setattr(disk_cache, "user_cache_dir", lambda name, **_: f"~/.cache/{name}")
    monkeypatch.chdir(tmp_path)
    assert compiles() and not files(tmp_path)
