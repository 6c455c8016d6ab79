"""The package works when installed away from the checkout. Nothing here uses the network."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.launching import ROOT


def run(*command, cwd, **environment):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built_wheel(folder, project=ROOT):
    wheels = folder / "wheels" / project.name
    run(sys.executable, "-m", "build", "-w", "--no-isolation", "-o", wheels, project, cwd=folder)
    (wheel,) = wheels.glob("*.whl")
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


def test_the_softmax_example_runs_from_an_installation(tmp_path):
    site = tmp_path / "site"
    options = "--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--no-cache-dir"
    pip = sys.executable, "-m", "pip", "--disable-pip-version-check"
    run(*pip, "install", *options, "--target", site, git_url(tmp_path), cwd=tmp_path)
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


def dependencies(name, found):
    """The installed distributions that `name` needs at run time, and those that they need."""
    for requirement in map(Requirement, metadata.requires(name) or []):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            distribution = metadata.distribution(requirement.name)
            if distribution.name not in found:
                found[distribution.name] = distribution
                dependencies(requirement.name, found)
    return found


def clean_environment(folder):
    """Its Python. It has links to shark_tk's dependencies, and no other package."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in dependencies("shark_tk", {}).values():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():  # IREE's two share a folder
                (site / top).symlink_to(distribution.locate_file(top))
    return folder / "bin/python"


@pytest.mark.thorough
def test_a_kernel_runs_on_the_device_of_an_installed_plugin(tmp_path):
    python = clean_environment(tmp_path / "environment")
    wheels = built_wheel(tmp_path), built_wheel(tmp_path, ROOT / "examples/plugin")
    pip = sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", python
    isolated = {"cwd": tmp_path, "PYTHONPATH": "", "SHARK_TK_CACHE_DIR": str(tmp_path / "cache")}
    run(*pip, "install", "--no-index", "--no-compile", "--no-cache-dir", *wheels, **isolated)
    shutil.copy(ROOT / "examples/plugin/demo.py", tmp_path)
    assert run(python, "demo.py", **isolated) == "toy:0, of DLPack type 12, matches NumPy\n"
    where = "import importlib.util as u, shark_tk; print(shark_tk.__file__, u.find_spec('torch'))"
    package, torch = run(python, "-c", where, **isolated).split()
    assert (Path(package).is_relative_to(tmp_path), torch) == (True, "None")
    assert "Toy on local-sync" in run(python.with_name("shark-tk"), "devices", **isolated)
