"""The `matcher` executable."""

from siamese_ros.nodes.runtime.entry import start_node


def main() -> None:
    """Run the node until it finishes or receives a shutdown signal."""
    start_node("matcher", "siamese_ros.nodes.matcher_node:MatcherNode")


if __name__ == "__main__":
    main()
