"""Conversions between arrays or results and ROS messages."""
