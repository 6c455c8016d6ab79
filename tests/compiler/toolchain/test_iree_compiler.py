"""IREE's compiler as a child process: odd paths, signals, and a lack of memory."""

import contextlib
import os
import signal
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk import limits
from shark_tk.compiler.toolchain import iree_compiler
from tests.launching import ROOT, N, cached_kernels, output_of, ramp, run_python, start_python
from tests.runtime.processes import eventually, is_alive, linux_only, script, stopped_compiler

pytestmark = linux_only
thorough = pytest.mark.thorough
ODD = "a b'c\"d $(touch made) `touch made` ; é[*]"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The TMPDIR of a child process, which also gets an empty cache."""
    (folder := tmp_path / ODD).mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("SHARK_TK_CACHE_DIR", str(tmp_path / f"cache {ODD}"))
    monkeypatch.chdir(tmp_path)
    return folder


def test_odd_folders_and_names(tmp_path, temporary):
    """The compiler is installed in an odd folder too. The path of its linker is made from that."""
    site, real = tmp_path / f"site {ODD}", iree_compiler._executable().parents[1]
    (site / "iree").mkdir(parents=True)
    (site / "iree/compiler").symlink_to(real)
    source = script("""
        from shark_tk.compiler.toolchain import iree_compiler

        assert "touch" in str(iree_compiler._executable())
        function = add.__wrapped__
        function.__name__ = sys.argv[1]
        add = tk.gen.kernel(N)(function)
        check()
        add.export(sys.argv[1] + ".vmfb", "hip:gfx942", variants={"n": 1})
    """)
    paths = {"PYTHONPATH": f"{site}:{ROOT}", "SHARK_TK_DUMP_DIR": tmp_path / f"dump {ODD}"}
    run_python(tmp_path, source, ODD, **paths)
    assert list(paths["SHARK_TK_DUMP_DIR"].glob("*/*assembly.s"))
    assert not list(temporary.iterdir()) and not list(tmp_path.rglob("made"))


def test_sigchld_ignored(tmp_path, temporary):
    source = script("""
        from shark_tk.compiler.toolchain import iree_compiler

        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        check()
        iree_compiler._LEAN_FLAGS = ("--no-such-flag",)
        try:
            check(2)
        except tk.CompileError:
            print(signal.getsignal(signal.SIGCHLD).name)
    """)
    assert run_python(tmp_path, source) == "SIG_IGN"
    assert len(cached_kernels(Path(os.environ["SHARK_TK_CACHE_DIR"]))) == 1


COMPILING = """
    import itertools

    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for n in itertools.count():
            check(n)
    except (tk.CompileError, KeyboardInterrupt) as error:
        print(repr(error), os.listdir(os.environ["TMPDIR"]))
    check(n)
"""


@pytest.mark.parametrize("victim", ["compiler", pytest.param("supervisor", marks=thorough)])
def test_the_compiler_is_killed(tmp_path, temporary, victim):
    child = start_python(tmp_path, script(COMPILING))
    compiler = stopped_compiler(child)
    (compiler if victim == "compiler" else compiler.parent()).kill()
    printed = output_of(child)
    assert "compiler was killed by SIGKILL while compiling `add`" in printed
    assert "fault" not in printed and printed.endswith("[]") and not is_alive(compiler)


def test_ctrl_c_stops_the_compiler(tmp_path, temporary):
    child = start_python(tmp_path, script(COMPILING))
    compiler = stopped_compiler(child)
    child.send_signal(signal.SIGINT)
    assert output_of(child) == "KeyboardInterrupt() []"
    assert not is_alive(compiler)


@thorough
def test_ctrl_c_stops_the_compilers_of_a_search(tmp_path, temporary):
    source = script("""
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @tk.autotune({tkl.sym.B: range(1, 100)})
        @tk.gen.kernel(1)
        def tuned(y: tkl.OutputBuffer[1, tkl.i32]):
            y[0] = tkl.sym.B

        try:
            tuned()
        except KeyboardInterrupt:
            print(os.listdir(os.environ["TMPDIR"]))
        check()
    """)
    child = start_python(tmp_path, source)
    compiler = stopped_compiler(child)
    child.send_signal(signal.SIGINT)
    assert output_of(child) == "[]" and not is_alive(compiler)


COMMAND_LINE = """
    from shark_tk.cli import main

    while True:
        main(["ir", sys.argv[1], "--stage", "launch"])
        sys.stdout = open(os.devnull, "w")
"""
# The fork keeps open the pipe whose end would tell of the parent's.
FORKING = """
    import itertools

    def fork(*_):
        if not os.fork():
            time.sleep(600)

    signal.signal(signal.SIGUSR1, fork)
    for n in itertools.count():
        check(n)
"""


def is_fork(process, parent):
    with contextlib.suppress(psutil.Error):
        return process.cmdline() == parent.cmdline()


@pytest.mark.parametrize(
    ("source", "number"),
    [
        pytest.param(COMPILING, signal.SIGKILL, id="SIGKILL"),
        pytest.param(COMPILING, signal.SIGTERM, id="SIGTERM", marks=thorough),
        pytest.param(COMMAND_LINE, signal.SIGKILL, id="command line", marks=thorough),
        pytest.param(FORKING, signal.SIGKILL, id="forked", marks=thorough),
    ],
)
def test_the_parent_is_killed(tmp_path, temporary, source, number):
    with start_python(tmp_path, script(source), ROOT / "examples/softmax.py") as child:
        compiler, parent, forks = stopped_compiler(child), psutil.Process(child.pid), []
        started = [compiler.parent(), compiler, *compiler.children(recursive=True)]
        if source is FORKING:
            child.send_signal(signal.SIGUSR1)
            forks = eventually(lambda: [x for x in parent.children() if is_fork(x, parent)])
        assert list(temporary.iterdir())
        child.send_signal(number)
        try:
            # The native launcher may be compiling too, in a folder of its own.
            eventually(lambda: not any(map(is_alive, started)) and not list(temporary.iterdir()))
        finally:
            for fork in forks:
                fork.kill()


def launch_a_new_kernel():
    @tk.gen.kernel(1)
    def double(x: tkl.InputBuffer[N, tkl.f32], y: tkl.OutputBuffer[N, tkl.f32]):
        y[:] = x[:] * 2

    return double(ramp(2)).tolist()


def shell_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return path


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [
        ("exit 0", "could not compile `double`"),
        ('"$REAL" "$@" > whole; head -c 1000 whole', "damaged module for `double`"),
        ("kill -TERM $$", "compiler was killed by SIGTERM"),
        ("ulimit -c 0; kill -SEGV $$", "compiler was killed by SIGSEGV"),
        ('ulimit -v 100000; exec "$REAL" "$@"', "too little memory"),
    ],
)
def test_a_compile_that_goes_wrong_is_not_cached(tmp_path, monkeypatch, behaviour, message):
    real = iree_compiler._executable()
    stand_in = shell_script(tmp_path / "compiler", behaviour)
    (tmp_path / "iree-lld").symlink_to(real.with_name("iree-lld"))
    monkeypatch.setenv("REAL", str(real))
    monkeypatch.setenv("SHARK_TK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(iree_compiler, "_executable", lambda: stand_in)
    with pytest.raises(tk.CompileError, match=message):
        launch_a_new_kernel()
    assert not cached_kernels(tmp_path / "cache")


@pytest.mark.parametrize("executable", [None, "/bin/false"])
def test_an_application_that_embeds_python(temporary, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with monkeypatch.context() as patch, pytest.raises(tk.LimitError, match="limit of 0 seconds"):
        patch.setattr(limits, "COMPILE_SECONDS", 0)
        launch_a_new_kernel()
    assert launch_a_new_kernel() == [0, 2]
    assert not list(temporary.iterdir())


def test_the_linker_is_killed(tmp_path, monkeypatch):
    shell_script(tmp_path / "linker", "kill -KILL $$")
    monkeypatch.setenv("IREE_LLVM_EMBEDDED_LINKER_PATH", str(tmp_path / "linker"))
    monkeypatch.setenv("SHARK_TK_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(tk.CompileError, match="linker was killed by SIGKILL"):
        launch_a_new_kernel()


@pytest.mark.parametrize(
    "use",
    [
        "check()",
        pytest.param("add.export('a.vmfb', variants={'n': 1})", marks=thorough),
        pytest.param("tk.gen.TestLaunchContext(run=False).__enter__(); check()", marks=thorough),
    ],
)
def test_too_little_memory_to_load_the_compiler(tmp_path, temporary, use):
    source = script(f"""
        import psutil, resource

        before = resource.getrlimit(resource.RLIMIT_AS)
        for megabytes in 6, 8, 16, 200:  # with the first three, not even IREE's runtime fits
            room = psutil.Process().memory_info().vms + (megabytes << 20)
            resource.setrlimit(resource.RLIMIT_AS, (room, before[1]))
            try:
                {use}
            except tk.Error as error:
                print(error)
            resource.setrlimit(resource.RLIMIT_AS, before)
        with tk.gen.LaunchContext():
            check()
    """)
    assert run_python(tmp_path, source).count("too little memory") == 4
