"""The `localiser` executable."""

from siamese_ros.nodes.runtime.entry import start_node


def main() -> None:
    """Run the node until it finishes or receives a shutdown signal."""
    start_node("localiser", "siamese_ros.nodes.localiser_node:LocaliserNode")


if __name__ == "__main__":
    main()
