"""The disk cache, alone and behind launches."""

import os
import shutil
import time

import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.runtime import cache
from tests.launching import (
    ROOT,
    cached_kernels,
    count_compiles,
    output_of,
    run_python,
    start_python,
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARK_TK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_any_damage_is_a_miss(folder):
    cache.write("a", b"payload")
    assert cache.read("a") == b"payload"
    good = (folder / "a.tkc").read_bytes()
    flipped = [good[:n] + bytes([good[n] ^ 1]) + good[n + 1 :] for n in range(len(good))]
    for damaged in [*flipped, *(good[:n] for n in range(len(good))), good + b"\0"]:
        (folder / "a.tkc").write_bytes(damaged)
        assert cache.read("a") is None
    (folder / "b.tkc").write_bytes(good)
    assert cache.read("b") is None


def test_the_cap_evicts_the_least_recently_used_of_its_own_files(folder, monkeypatch):
    monkeypatch.setenv("SHARK_TK_CACHE_MAX_BYTES", "3500")
    for key in "abc":
        cache.write(key, bytes(1000))
    for name in "notes.txt", "old.tkc-partial", "new.tkc-partial":
        (folder / name).write_bytes(bytes(5000))
    for hours, name in enumerate(["c.tkc", "b.tkc", "a.tkc", "notes.txt", "old.tkc-partial"], 1):
        os.utime(folder / name, (time.time() - 3600 * hours,) * 2)
    cache.read("a")
    cache.write("d", bytes(1000))
    assert names_in(folder) == ["a.tkc", "c.tkc", "d.tkc", "new.tkc-partial", "notes.txt"]


def test_an_entry_larger_than_the_cap_leaves_the_others(folder, monkeypatch):
    monkeypatch.setenv("SHARK_TK_CACHE_MAX_BYTES", "1000")
    cache.write("small", b"")
    cache.write("large", bytes(2000))
    assert names_in(folder) == ["small.tkc"]
    monkeypatch.setenv("SHARK_TK_CACHE_MAX_BYTES", "1 GB")
    with pytest.raises(tk.Error, match="SHARK_TK_CACHE_MAX_BYTES"):
        cache.write("small", b"")


def test_a_write_that_fails_leaves_the_old_entry(folder, monkeypatch):
    def disk_full(*_):
        raise OSError("no space left")

    cache.write("a", b"old")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", disk_full)
        cache.write("a", b"new")
    assert (cache.read("a"), names_in(folder)) == (b"old", ["a.tkc"])


def launch_a_new_kernel():
    @tk.gen.kernel(1)
    def seven(y: tkl.OutputBuffer[1, tkl.i32]):
        y[0] = 7

    return seven()


def test_a_truncated_entry_is_compiled_again(folder, monkeypatch):
    compiles = count_compiles(monkeypatch)
    assert (launch_a_new_kernel(), launch_a_new_kernel(), len(compiles)) == (7, 7, 1)
    (entry,) = cached_kernels(folder)
    os.truncate(entry, entry.stat().st_size // 2)
    assert (launch_a_new_kernel(), launch_a_new_kernel(), len(compiles)) == (7, 7, 2)


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda entry: entry[:8], id="an empty module"),
        pytest.param(lambda entry: b"", id="nothing"),
        pytest.param(lambda entry: entry[: len(entry) // 2], id="half"),
        pytest.param(lambda entry: entry[::-1], id="nonsense"),
        pytest.param(lambda entry: entry.replace(b"\x7fELF", b"????"), id="bad machine code"),
    ],
)
@pytest.mark.parametrize("context", [tk.gen.LaunchContext, tk.gen.TestLaunchContext])
def test_an_entry_that_fails_to_load_is_built_again(folder, monkeypatch, spoil, context):
    """Its checksum is right, as when a faulty module was stored whole."""
    with context():
        launch_a_new_kernel()
        (path,) = cached_kernels(folder)
        cache.write(path.stem, spoil(cache.read(path.stem)))
        compiles = count_compiles(monkeypatch)
        assert (launch_a_new_kernel(), launch_a_new_kernel(), len(compiles)) == (7, 7, 1)


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file is in the way")
    assert launch_a_new_kernel() == 7
    assert folder.read_text() == "a file is in the way"


STORES_A_GLOBAL = """
    import sys
    import shark_tk as tk
    import shark_tk.lang as tkl

    C, N = int(sys.argv[1]), tkl.sym.N

    @tk.gen.kernel(1)
    def fill(y: tkl.OutputBuffer[N, tkl.i32], size: N):
        y[:] = C

    print(fill(int(sys.argv[2])), *sorted({"torch", "iree.compiler", "tqdm"} & set(sys.modules)))
"""


@pytest.mark.thorough
def test_an_edit_anywhere_in_the_package_is_a_miss(folder, tmp_path):
    package = shutil.copytree(ROOT / "shark_tk", tmp_path / "copy" / "shark_tk")

    def entries_after_a_launch(root):
        assert run_python(tmp_path, STORES_A_GLOBAL, 3, 2, PYTHONPATH=root).startswith("[3 3]")
        return len(cached_kernels(folder))

    assert (entries_after_a_launch(ROOT), entries_after_a_launch(package.parent)) == (1, 1)
    with (package / "limits.py").open("a") as file:
        file.write("# edited\n")
    assert entries_after_a_launch(package.parent) == 2


@pytest.mark.thorough
def test_processes_share_the_cache(folder, tmp_path):
    together = [start_python(tmp_path, STORES_A_GLOBAL, 3, 2) for _ in range(8)]
    printed = [output_of(process) for process in together]
    assert all(text.startswith("[3 3]") for text in printed)
    assert "[3 3] iree.compiler" in printed
    assert len(cached_kernels(folder)) == 1
    # Compiling would import IREE's compiler.
    assert run_python(tmp_path, STORES_A_GLOBAL, 3, 4) == "[3 3 3 3]"
    assert run_python(tmp_path, STORES_A_GLOBAL, 4, 2) == "[4 4] iree.compiler"
