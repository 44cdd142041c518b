<?xml version="1.0"?>
<package format="3">
  <name>tf2_msgs</name>
  <version>0.0.0</version>
  <description>The /tf message type, which the ROS 2 wheels lack. scripts/setup builds it only for those wheels.</description>
  <maintainer email="maintainers@siamese-ros.example">siamese_ros maintainers</maintainer>
  <license>Apache-2.0</license>
  <member_of_group>rosidl_interface_packages</member_of_group>
  <export>
    <build_type>ament_cmake</build_type>
  </export>
</package>
