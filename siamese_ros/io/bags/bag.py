"""A reader of ROS 1 and ROS 2 bags that does not depend on ROS."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import zstandard

from siamese_ros.errors import InputError
from siamese_ros.io.bags.files import list_bag_files, open_bag_file
from siamese_ros.io.bags.records import BagFile, Channel
from siamese_ros.io.messages import deserialise_message, get_base_topic, get_transport_rank

log = logging.getLogger(__name__)

_MAX_MESSAGE_BYTES = 1 << 30


class Bag:
    """The topics and messages of a bag. An unreadable file does not affect the remaining files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: list[BagFile] = []
        errors = []
        for file_path in list_bag_files(path):
            try:
                self._files.append(open_bag_file(file_path))
            except InputError as error:
                errors.append(str(error))
        if not self._files:
            raise InputError(errors[0] if errors else f"{path} is not a bag")
        if errors:
            log.warning("skipping unreadable bag files: %s", "; ".join(errors))
        self.is_corrupt = bool(errors) or any(file.is_corrupt for file in self._files)
        counts: Counter[Channel] = Counter()
        for file in self._files:
            counts.update(file.message_counts)
        # If publishers use different types on one topic, the type with the most messages is used.
        self.types = {
            channel.topic: channel.type_name for channel, _ in reversed(counts.most_common())
        }
        self.message_counts: Counter[str] = Counter()
        for channel, count in counts.items():
            if self._has_majority_type(channel):
                self.message_counts[channel.topic] += count
        self._first_messages: dict[str, Any] = {}

    def _has_majority_type(self, channel: Channel) -> bool:
        return channel.type_name == self.types[channel.topic]

    def list_topics(self, types: Collection[str]) -> list[str]:
        """Return the sorted non-empty topics whose message type is in `types`."""
        return sorted(
            topic
            for topic, type_name in self.types.items()
            if type_name in types and self.message_counts[topic]
        )

    def resolve_topic(self, topic: str, types: Collection[str], description: str) -> str:
        """Return the recorded name of `topic`, which may omit the leading slash and transport."""
        candidates = self.list_topics(types)
        for name in sorted(candidates, key=get_transport_rank):
            if topic.strip("/") in (name.lstrip("/"), get_base_topic(name).lstrip("/")):
                return name
        available = ", ".join(candidates) or "none"
        raise InputError(f"{self.path} has no {description} topic {topic}; available: {available}")

    def read_messages(self, topics: Collection[str]) -> Iterator[tuple[str, Any]]:
        """Yield (topic, message) for `topics` in recorded order. A malformed message is None."""
        for file in self._files:
            for channel, data in file.read_serialised(topics):
                if self._has_majority_type(channel):
                    yield channel.topic, _try_deserialise(channel, data)

    def read_first_message(self, topic: str) -> Any:
        """Return the first well-formed message on `topic`, or None. The result is cached."""
        if topic not in self._first_messages:
            messages = (message for _, message in self.read_messages([topic]) if message)
            self._first_messages[topic] = next(messages, None)
        return self._first_messages[topic]


def _try_deserialise(channel: Channel, data: bytes) -> Any:
    try:
        # rosbag2 supports per-message compression, which it declares only in the metadata file.
        if channel.ros_version == 2 and data.startswith(zstandard.FRAME_HEADER):
            data = zstandard.decompress(data, _MAX_MESSAGE_BYTES)
        return deserialise_message(data, channel.type_name, channel.ros_version)
    except (InputError, zstandard.ZstdError, MemoryError):
        return None
