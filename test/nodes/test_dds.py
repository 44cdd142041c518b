import os
import shutil
from types import SimpleNamespace

import pytest

from siamese_ros.nodes.runtime import dds
from siamese_ros.nodes.runtime.dds import (
    apply_large_image_profile,
    get_image_loss_hint,
    get_profile_path,
)


@pytest.mark.parametrize(
    ("distro", "supported"),
    [("humble", {"flag"}), ("jazzy", {"flag", "range"}), ("kilted", {"range"}), ("", {"range"})],
)
def test_get_profile_path_omits_udp_only_if_localhost_only(monkeypatch, distro, supported):
    environments = {
        "flag": {"ROS_LOCALHOST_ONLY": "1"},
        "range": {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"},
        "neither": {},
    }
    for mechanism, variables in environments.items():
        monkeypatch.setattr(os, "environ", {"ROS_DISTRO": distro, **variables})
        assert ("UDPv4" in get_profile_path().read_text()) == (mechanism not in supported)


@pytest.mark.parametrize(("free_mb", "applied"), [(64, False), (1024, True)])
def test_apply_large_image_profile_requires_free_shared_memory(monkeypatch, free_mb, applied):
    if "fastrtps" not in dds.get_rmw_implementation_identifier():
        pytest.skip("the middleware is not Fast DDS")
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_mb << 20))
    assert ("--shm-size" not in apply_large_image_profile()) == applied == bool(os.environ)


@pytest.mark.parametrize(
    ("middleware", "is_fast_dds"),
    [
        ("rmw_fastrtps_cpp", True),
        ("rmw_fastrtps_dynamic_cpp", True),
        ("rmw_cyclonedds_cpp", False),
        ("rmw_zenoh_cpp", False),
    ],
)
def test_get_image_loss_hint_depends_on_middleware(monkeypatch, middleware, is_fast_dds):
    monkeypatch.setattr(dds, "get_rmw_implementation_identifier", lambda: middleware)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert bool(apply_large_image_profile()) == ("DDS" in get_image_loss_hint()) == is_fast_dds
    assert "reliable or compressed" in get_image_loss_hint()
