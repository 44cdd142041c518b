"""Readers of ROS 1 and ROS 2 bags that do not depend on ROS."""
