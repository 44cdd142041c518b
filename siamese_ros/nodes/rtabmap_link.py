"""The `rtabmap_link` executable."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from siamese_ros.errors import SiameseRosError
from siamese_ros.nodes.runtime.entry import start_node

if TYPE_CHECKING:
    from siamese_ros.nodes.runtime.process import NodeProcess


def create_node(process: "NodeProcess") -> object:
    """Create the node, after checking for the optional message packages that it imports."""
    for package in ("rtabmap_msgs", "tf2_msgs"):
        if not find_spec(package):
            raise SiameseRosError(
                f"rtabmap_link needs {package}: install "
                f"ros-$ROS_DISTRO-{package.replace('_', '-')}, or source the workspace that has it"
            )
    from siamese_ros.nodes.rtabmap_link_node import RtabmapLinkNode

    return RtabmapLinkNode(process)


def main() -> None:
    """Run the node until it finishes or receives a shutdown signal."""
    start_node("rtabmap_link", "siamese_ros.nodes.rtabmap_link:create_node")


if __name__ == "__main__":
    main()
