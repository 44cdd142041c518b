"""Tests of the pip requirements on each supported platform."""

from pathlib import Path

import pytest
from packaging.requirements import Requirement
from pip._vendor import tomli  # Python 3.10 has no tomllib

ROOT = Path(__file__).parent.parent


def filter_versions(package, versions, machine, python):
    """Return the `versions` of `package` that the `gpu` extra allows, or None if not required."""
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    lines += project["optional-dependencies"]["gpu"]
    platform = {"platform_machine": machine, "python_version": python, "sys_platform": "linux"}
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    specifiers = [
        requirement.specifier
        for requirement in requirements
        if requirement.name.startswith(package)
        and (not requirement.marker or requirement.marker.evaluate(platform))
    ]
    if not specifiers:
        return None
    return [
        version for version in versions if all(version in specifier for specifier in specifiers)
    ]


@pytest.mark.parametrize(("python", "expected"), [("3.10", "1.18.1"), ("3.12", "1.27.0")])
def test_requirements_on_arm_exclude_onnxruntime_that_aborts_with_offline_cores(python, expected):
    versions = [*(f"1.{minor}.2" for minor in range(19, 27)), expected]
    assert filter_versions("onnxruntime", versions, "aarch64", python) == [expected]


def test_requirements_on_jetpack_6_match_onnxruntime_and_driver():
    assert filter_versions("numpy", ["1.21.6", "2.0.0"], "aarch64", "3.10") == ["1.21.6"]
    assert filter_versions("cuda-bindings", ["12.9.0", "13.0.0"], "aarch64", "3.10") == ["12.9.0"]


@pytest.mark.parametrize("python", ["3.10", "3.12"])
def test_requirements_include_tensorrt_on_x86_but_not_on_jetson(python):
    assert filter_versions("tensorrt", [], "x86_64", python) is not None
    assert filter_versions("tensorrt", [], "aarch64", python) is None
