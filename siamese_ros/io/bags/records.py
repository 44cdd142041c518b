"""The interface shared by the readers of all bag storage formats."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

log = logging.getLogger(__name__)

_MAX_ERROR_LENGTH = 100  # some parser errors quote their entire input


@dataclass(frozen=True)
class Channel:
    """One publisher's topic and type. `ros_version` (1 or 2) selects the serialisation format."""

    topic: str
    type_name: str
    ros_version: int

    @classmethod
    def from_metadata(cls, topic: str, type_name: str, encoding: str) -> "Channel":
        """Create a channel with a ROS 2 type name. A non-ROS `encoding` is appended to the name."""
        if encoding not in ("ros1", "cdr"):
            type_name = f"{type_name} as {encoding}"
        elif type_name.count("/") == 1:
            type_name = type_name.replace("/", "/msg/")
        return cls(topic, type_name, ros_version=1 if encoding == "ros1" else 2)


def summarise_error(error: Exception) -> str:
    """Return the message of `error` as one truncated line, or its type name if it has none."""
    return " ".join(str(error).split())[:_MAX_ERROR_LENGTH] or type(error).__name__


class BagFile:
    """A reader of one file of a bag. `display_path` is the path shown in warnings."""

    def __init__(self, path: Path, display_path: Path) -> None:
        self.path, self.display_path = path, display_path
        self.message_counts: Counter[Channel] = Counter()
        self.is_corrupt = False

    def read_serialised(self, topics: Collection[str]) -> Iterator[tuple[Channel, bytes]]:
        """Yield (channel, serialised message) for `topics`, in recorded order."""
        raise NotImplementedError

    def _report_corruption(self, description: str) -> None:
        # The message is formatted eagerly so that log deduplication distinguishes between files.
        if not self.is_corrupt:
            log.warning(f"{self.display_path} {description}; reading the intact messages")
        self.is_corrupt = True
