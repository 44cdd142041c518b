import itertools
import os

import pytest

rclpy = pytest.importorskip("rclpy", reason="needs ROS 2; run scripts/test")

from siamese_ros.nodes.runtime.dds import apply_large_image_profile, isolate_ros_domain  # noqa: E402
from test.robot import Robot  # noqa: E402

_NAMESPACE_IDS = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def ros_context():
    os.environ["ROS_PYTHON_CHECK_FIELDS"] = "1"  # Humble always checks fields
    isolate_ros_domain()
    apply_large_image_profile()
    rclpy.init()
    yield
    rclpy.shutdown()


@pytest.fixture
def robot(tmp_path):
    harness = Robot(f"/test_{os.getpid()}_{next(_NAMESPACE_IDS)}", tmp_path)
    yield harness
    harness.close()
    print(*(child.log for child in harness.children))
