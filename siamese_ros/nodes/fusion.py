"""The `fusion` executable."""

from siamese_ros.nodes.runtime.entry import start_node


def main() -> None:
    """Run the node until it finishes or receives a shutdown signal."""
    start_node("fusion", "siamese_ros.nodes.fusion_node:FusionNode")


if __name__ == "__main__":
    main()
