"""A minimal rclpy relay of the nodes' input and output messages, which bounds their latency."""

import contextlib

import rclpy
from nav_msgs.msg import Odometry
from rclpy.executors import ExternalShutdownException
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image

from siamese_ros.msg import Similarity
from siamese_ros.nodes.runtime.dds import apply_large_image_profile


def main() -> None:
    """Publish a `Similarity` for every image, and republish `far/image` on `fused/image`."""
    apply_large_image_profile()
    rclpy.init()
    node = rclpy.create_node("relay")
    similarity_publisher = node.create_publisher(Similarity, "similarity", 10)
    fused_publisher = node.create_publisher(Image, "fused/image", 10)
    for message_type, topic in ((Image, "image"), (CompressedImage, "image/compressed")):
        node.create_subscription(
            message_type,
            topic,
            lambda message: similarity_publisher.publish(Similarity(header=message.header)),
            qos_profile_sensor_data,
        )
    for message_type, topic in ((Image, "near/image"), (Odometry, "odom")):
        node.create_subscription(message_type, topic, lambda _: None, qos_profile_sensor_data)
    node.create_subscription(Image, "far/image", fused_publisher.publish, qos_profile_sensor_data)
    with contextlib.suppress(KeyboardInterrupt, ExternalShutdownException):
        rclpy.spin(node)


if __name__ == "__main__":
    main()
