"""The `player` executable."""

from siamese_ros.nodes.runtime.entry import start_node


def main() -> None:
    """Run the node until it finishes or receives a shutdown signal."""
    start_node("player", "siamese_ros.nodes.player_node:create_player")


if __name__ == "__main__":
    main()
