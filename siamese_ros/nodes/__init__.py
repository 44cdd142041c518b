"""The ROS 2 nodes. No module outside this subpackage imports rclpy."""
