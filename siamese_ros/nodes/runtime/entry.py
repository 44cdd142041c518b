"""Process set-up that must precede a node's slow imports."""

import os
import pkgutil
import sys

from siamese_ros.errors import SiameseRosError
from siamese_ros.memory import configure_allocator
from siamese_ros.nodes.runtime.signals import set_shutdown_handler


def start_node(name: str, factory_name: str) -> None:
    """Run node `name`, created by the callable `factory_name`, given as "module:attribute"."""
    set_shutdown_handler(lambda *_: os._exit(0))  # no resources need releasing yet
    configure_allocator()
    from siamese_ros.nodes.runtime.process import run_node  # slow: imports rclpy

    try:
        factory = pkgutil.resolve_name(factory_name)
    except SiameseRosError as error:  # an optional dependency is not installed
        sys.exit(f"error: cannot start the {name}: {error}")
    run_node(name, factory)
