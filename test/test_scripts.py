"""Tests of the scripts that select a Python and install the dependencies."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
INTERPRETER = str(Path(sys.executable).resolve())


def run_script(path, **environment):
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("ROS_DISTRO", "PYTHON")
    }
    return subprocess.run([path], env=inherited | environment, capture_output=True, text=True)


@pytest.fixture
def bin_directory(tmp_path):
    """A directory for PATH, with the shell's tools and a `python3` that fails the version check."""
    for tool in ("bash", "dirname"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    (tmp_path / "python3").symlink_to(shutil.which("false"))
    return tmp_path


@pytest.mark.parametrize("name", ["python3.14", "python3.10"])
def test_find_python_skips_unsupported_python3(bin_directory, name):
    (bin_directory / name).symlink_to(INTERPRETER)
    result = run_script(ROOT / "scripts/find-python", PATH=str(bin_directory))
    assert result.stdout.strip() == INTERPRETER


def test_find_python_without_candidate_names_supported_versions(bin_directory):
    result = run_script(ROOT / "scripts/find-python", PATH=str(bin_directory))
    assert result.returncode == 1
    assert "3.14 3.13 3.12 3.11 3.10" in result.stderr


@pytest.mark.parametrize("is_same_python", [True, False])
def test_setup_rebuilds_environment_of_another_python(tmp_path, is_same_python):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / ".python-version", tmp_path)
    marker = tmp_path / ".env/venv/marker"
    marker.parent.mkdir(parents=True)
    marker.touch()
    (tmp_path / ".env/done").mkdir()
    previous_python = INTERPRETER if is_same_python else "/usr/bin/python3.15"
    (tmp_path / ".env/configuration").write_text(f"wheels {previous_python} {tmp_path}\n")
    # Without an index, the script stops at its first download.
    run_script(tmp_path / "scripts/setup", PYTHON=INTERPRETER, PIP_NO_INDEX="1")
    assert marker.exists() == is_same_python
    assert (tmp_path / ".env/venv/bin/python").exists() != is_same_python


@pytest.mark.parametrize("extra", ["localise", "test"])
def test_install_dependencies_omits_gtsam_dependencies(extra):
    script = runpy.run_path(str(ROOT / "scripts/install-dependencies"))
    with_dependencies, without_dependencies = script["get_pip_arguments"]([extra])
    assert not any(line.startswith("gtsam") for line in with_dependencies)
    assert without_dependencies[0] == "--no-deps"
    assert without_dependencies[1].startswith("gtsam")
