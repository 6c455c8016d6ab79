"""Compiles the simulator's libraries, once for each state of their source."""

import concurrent.futures
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

_SOURCE, BUILDS = Path(__file__).with_name("native"), Path(__file__).parents[2] / "build"
_NAMES = {"cuda": "libcuda.so", "hip": "libamdhip64.so"}
_FLAGS = "-std=gnu++20", "-O1", "-fPIC", "-frounding-math", "-ffp-contract=off", "-Wall", "-Werror"


def why_unavailable():
    if sys.platform != "linux":
        return "the GPU simulator needs Linux"
    return None if shutil.which("c++") else "the GPU simulator needs a C++ compiler: install g++"


def library(kind):
    """The path of one vendor's library, which is alone in its folder."""
    (folder := _folder() / kind).mkdir(parents=True, exist_ok=True)
    with open(_folder() / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (path := folder / _NAMES[kind]).exists():
            link(kind, linked := _folder() / "linked", path.name)
            linked.rename(path)
    return path


def _folder():
    files = [*sorted(_SOURCE.iterdir()), Path(__file__)]
    digest = hashlib.sha256(b"".join(x.read_bytes() for x in files)).hexdigest()
    return BUILDS / f"simulator-{digest[:16]}"


def link(kind, path, name):
    """`name` is the one by which the dynamic linker knows the library."""
    folder = _folder()
    sources = {folder / f"{x.stem}.o": [x] for x in _SOURCE.glob("*.cc") if x.stem != "driver"}
    sources[folder / f"{kind}.o"] = [_SOURCE / "driver.cc", f"-D{kind.upper()}"]
    if kind == "hip":
        (stubs := folder / "stubs.cc").write_text(_hip_stubs())
        sources[folder / "stubs.o"] = [stubs]
    missing = [x for x in sources if not x.exists()]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda x: _compile("-c", *sources[x], "-o", x), missing))
    # The library keeps its threads, so it must stay loaded.
    options = f"-Wl,-soname,{name},-z,nodelete,-Bsymbolic"
    _compile("-shared", *sources, options, "-o", path)


def _hip_stubs():
    """IREE insists on every function that it knows. Those that we leave out give an error."""
    from iree._runtime_libs import _runtime

    names = set(re.findall(rb"hip(?!Error|Success)[A-Z]\w+", Path(_runtime.__file__).read_bytes()))
    stub = 'extern "C" __attribute__((weak)) int {}() {{ return 801; }}\n'
    return "".join(stub.format(name.decode()) for name in sorted(names))


def _compile(*arguments):
    done = subprocess.run(["c++", *_FLAGS, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
