"""The package works when installed away from the checkout. Nothing here uses the network."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.launching import ROOT


def run(*command, cwd, **environment):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built_wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, ROOT, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def git_url(folder):
    """A repository of the working tree, so that the test sees changes that are not committed."""
    repository = folder / "repository"
    shutil.copytree(ROOT / "shark_tk", repository / "shark_tk")
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, repository)
    settings = "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"
    for command in ["init"], ["add", "."], ["commit", "-m", "Snapshot"]:
        run("git", *settings, *command, cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_the_softmax_example_runs_from_an_installation(source, tmp_path):
    site = tmp_path / "site"
    options = "--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--no-cache-dir"
    pip = sys.executable, "-m", "pip", "--disable-pip-version-check"
    run(*pip, "install", *options, "--target", site, source(tmp_path), cwd=tmp_path)
    shutil.copy(ROOT / "examples/softmax.py", tmp_path)
    printed = run(
        sys.executable,
        "-c",
        "import runpy, shark_tk; runpy.run_path('softmax.py', run_name='__main__'); "
        "print(shark_tk.__file__)",
        cwd=tmp_path,
        PYTHONPATH=str(site),
        SHARK_TK_CACHE_DIR=str(tmp_path / "cache"),
    )
    assert printed.splitlines() == ["softmax matches NumPy", str(site / "shark_tk/__init__.py")]
    assert (site / "shark_tk/py.typed").exists()
