"""The frame source for one camera of a bag."""

import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from siamese_ros.concurrency import parallel_map
from siamese_ros.errors import InputError
from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.stereo_calibration import RigCalibration
from siamese_ros.io.bags import topics
from siamese_ros.io.bags.bag import Bag
from siamese_ros.io.frames import Frame, Source, UnreadableFrame
from siamese_ros.io.images.decoding import decode_message
from siamese_ros.io.images.depth import ImageSynchroniser, StampedImage, decode_depth
from siamese_ros.io.messages import get_frame_id, get_stamp_ns, is_rectified
from siamese_ros.io.recorded_depth import DepthOptions, RecordedDepthSynchroniser
from siamese_ros.io.recorded_stereo import RecordedRightSynchroniser
from siamese_ros.io.video.decoder import VideoDecoder, is_video

log = logging.getLogger(__name__)

_MAX_LAG_FRAMES = 30  # images that may be recorded between an image and its depth or right image


@dataclass(frozen=True)
class _ImageRecord:
    """An image message, or None if it is corrupt, with the latest calibration messages."""

    message: Any
    camera: Camera | None
    infos: dict[str, Any]  # by topic


class BagSource(Source):
    """A camera topic of a bag, with the associated calibration, depth and right image topics."""

    def __init__(self, path: Path, topic: str, depth: DepthOptions, right_topic: str) -> None:
        self.bag = bag = Bag(path)
        self._is_right_required = right_topic not in ("", "none")
        self._right_topic = ""
        if self._is_right_required:
            self._right_topic = topics.select_camera_topic(bag, right_topic)
        self.topic = topics.select_camera_topic(bag, topic, self._right_topic)
        if not right_topic:
            self._right_topic = topics.find_right_topic(bag, self.topic)
        if self._right_topic == self.topic:
            raise InputError(f"{path}: {self.topic} cannot be both the left and the right topic")
        self._right_info_topic = self._right_topic and topics.find_info_topic(
            bag, self._right_topic
        )
        self._info_topic = topics.find_info_topic(bag, self.topic)
        self.camera_info = bag.read_first_message(self._info_topic)
        self._depth_topic = ""
        if depth.is_enabled:
            self._depth_topic = topics.select_depth_topic(bag, self.topic, depth.topic)
        self._depth_unit_m = depth.unit_m or topics.read_depth_unit_m(bag, self._depth_topic)
        self.has_depth = bool(self._depth_topic)
        if self._depth_topic == self.topic:
            raise InputError(f"{path}: {self.topic} cannot be both the camera and the depth topic")
        first_image = bag.read_first_message(self.topic)
        first_depth = bag.read_first_message(self._depth_topic)
        if first_image and first_depth and get_frame_id(first_image) != get_frame_id(first_depth):
            log.warning(
                "%s: depth frame_id %r differs from image frame_id %r; is the depth registered?",
                path,
                get_frame_id(first_depth),
                get_frame_id(first_image),
            )

    def __len__(self) -> int:
        return self.bag.message_counts[self.topic]

    def _generate_frames(self, grey: bool) -> Iterator[Frame | UnreadableFrame]:
        path = self.bag.path
        depths = RecordedDepthSynchroniser(f"{path}: {self._depth_topic}", self._depth_unit_m)
        rights = RecordedRightSynchroniser(f"{path}: {self._right_topic}", self._is_right_required)
        by_topic = (self._depth_topic, depths), (self._right_topic, rights)
        synchronisers: dict[str, ImageSynchroniser] = {
            topic: synchroniser for topic, synchroniser in by_topic if topic
        }

        def select_nearest(record: _ImageRecord) -> tuple:
            if record.message is None:
                return record, None, None
            stamp_ns = get_stamp_ns(record.message)
            return record, depths.select_nearest(stamp_ns), rights.select_nearest(stamp_ns)

        def decode_task(task: tuple) -> tuple:
            return self._decode_frame(task[0].message, task[0].camera, grey), *task

        tasks = map(select_nearest, self._buffer_until_paired(synchronisers, grey))
        for frame, record, nearest_depth, nearest_right in parallel_map(decode_task, tasks):
            if isinstance(frame, Frame):
                depth = depths.read_scaled_depth(nearest_depth, frame.image, frame.stamp_ns)
                frame = replace(frame, depth=depth)
                if self._right_topic:
                    rig = self._try_parse_rig(record.infos)
                    frame = replace(frame, right=rights.read_right_image(nearest_right, rig))
            yield frame
        if self.has_depth:
            depths.warn_if_unpaired()
        rights.check_paired_count()

    def _buffer_until_paired(
        self, synchronisers: dict[str, ImageSynchroniser], grey: bool
    ) -> Iterator[_ImageRecord]:
        """Yield the images, delaying each until `synchronisers`, by topic, reach its stamp."""
        camera = self._parse_calibration(self.camera_info, warn=True)
        info_topics = filter(None, (self._info_topic, self._right_info_topic))
        infos = {topic: self.bag.read_first_message(topic) for topic in info_topics}
        queue: deque[_ImageRecord] = deque()

        def is_paired(message: Any) -> bool:
            return message is None or all(
                synchroniser.has_reached(get_stamp_ns(message))
                for synchroniser in synchronisers.values()
            )

        for topic, message in self._read_messages([self.topic, *infos, *synchronisers]):
            if topic == self.topic:
                queue.append(_ImageRecord(message, camera, infos))
            elif message and topic in infos:
                infos = infos | {topic: message}
                if topic == self._info_topic:
                    camera = self._parse_calibration(message, warn=camera is not None)
            elif message:
                is_right = topic == self._right_topic
                decode = partial(decode_message, grey=grey) if is_right else decode_depth
                stamped = StampedImage(get_stamp_ns(message), partial(decode, message))
                synchronisers[topic].add(stamped)
            while queue and (len(queue) > _MAX_LAG_FRAMES or is_paired(queue[0].message)):
                yield queue.popleft()
        yield from queue

    def _read_messages(self, selected_topics: list[str]) -> Iterator[tuple[str, Any]]:
        """Yield (topic, message) in recorded order, with the cameras' video packets decoded."""
        decoders = {self.topic: VideoDecoder(), self._right_topic: VideoDecoder()}
        for topic, message in self.bag.read_messages(selected_topics):
            if topic in decoders and message and is_video(message):
                yield from ((topic, image) for image in decoders[topic].decode(message))
            else:
                yield topic, message
        for topic, decoder in reversed(decoders.items()):
            yield from ((topic, image) for image in decoder.flush())

    def _try_parse_rig(self, infos: dict[str, Any]) -> RigCalibration | InputError:
        left, right = infos.get(self._info_topic), infos.get(self._right_info_topic)
        if not (left and right):
            topic = self._right_topic if left else self.topic
            return InputError(f"{topic} has no camera_info, so the baseline is unknown")
        rectified = is_rectified(self.topic), is_rectified(self._right_topic)
        try:
            return RigCalibration.from_infos(left, right, rectified)
        except InputError as error:
            return error

    def _decode_frame(
        self, message: Any, camera: Camera | None, grey: bool
    ) -> Frame | UnreadableFrame:
        if message is None:
            return UnreadableFrame(None, f"{self.bag.path}: a message on {self.topic} is corrupt")
        stamp_ns = get_stamp_ns(message)
        try:
            image = decode_message(message, grey)
        except InputError as error:
            return UnreadableFrame(stamp_ns, f"{self.bag.path}: {self.topic}: {error}")
        return Frame(image, stamp_ns, camera, message.header.frame_id)

    def _parse_calibration(self, info: Any, warn: bool) -> Camera | None:
        try:
            return info and Camera.from_info(info, is_rectified(self.topic))
        except InputError as error:
            if warn:
                log.warning("%s: ignoring %s: %s", self.bag.path, self._info_topic, error)
            return None
