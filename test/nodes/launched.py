"""Helpers shared by the launch_testing files."""

import tempfile
import unittest
from pathlib import Path

import launch_testing
import rclpy
from ament_index_python.packages import get_package_share_directory
from launch import LaunchDescription
from launch.actions import IncludeLaunchDescription
from launch.launch_description_sources import PythonLaunchDescriptionSource
from launch_testing.actions import ReadyToTest

from siamese_ros.nodes.runtime.dds import apply_large_image_profile, isolate_ros_domain
from test.robot import Robot


def include_launch_file(name, **arguments):
    isolate_ros_domain()
    apply_large_image_profile()
    source = PythonLaunchDescriptionSource(
        f"{get_package_share_directory('siamese_ros')}/launch/{name}"
    )
    arguments["namespace"] = "robot"
    return LaunchDescription(
        [IncludeLaunchDescription(source, launch_arguments=arguments.items()), ReadyToTest()]
    )


class RobotTestCase(unittest.TestCase):
    def setUp(self):
        rclpy.init()
        self.addCleanup(rclpy.shutdown)
        self.robot = Robot("/robot", Path(tempfile.gettempdir()))
        self.addCleanup(self.robot.close)


@launch_testing.post_shutdown_test()
class TestExit(unittest.TestCase):
    def test_shutdown_exit_codes_are_zero(self, proc_info):
        launch_testing.asserts.assertExitCodes(proc_info)
