"""The matcher node."""

import logging
import threading
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from std_msgs.msg import Header
from std_srvs.srv import Trigger

from siamese_ros import msg
from siamese_ros.concurrency import prefetch
from siamese_ros.errors import InputError, SiameseRosError
from siamese_ros.geometry.rectification import RightImage, process_with_fallback
from siamese_ros.matching import Matcher, MatcherSettings, Result
from siamese_ros.matching.loop_closure_buffer import MAX_DELAY_FRAMES
from siamese_ros.matching.matcher import MAX_CAMERAS
from siamese_ros.nodes.inputs.camera import CameraFrame, CameraTopics, QueuedImage
from siamese_ros.nodes.inputs.frame_queue import FrameQueue
from siamese_ros.nodes.messages.results import to_loop_closure, to_place_descriptor
from siamese_ros.nodes.messages.standard import to_header
from siamese_ros.nodes.runtime.diagnostics import DiagnosticsReporter
from siamese_ros.nodes.runtime.parameters import declare_settings
from siamese_ros.nodes.runtime.process import NodeProcess
from siamese_ros.nodes.settings import CameraSettings, InputSettings

log = logging.getLogger(__name__)


class MatcherNode:
    """A node that matches on a worker thread, so the executor thread can count every dropped frame.

    `LocaliserNode` overrides `_create_matcher`, `_match_frame` and `_start_session`.
    """

    def __init__(self, process: NodeProcess) -> None:
        node = process.node
        self._input_settings = input_settings = declare_settings(node, InputSettings)
        camera_settings = declare_settings(node, CameraSettings)
        camera_count = len(camera_settings.cameras)
        if camera_count > MAX_CAMERAS:
            raise InputError(f"cameras has {camera_count} names; expected at most {MAX_CAMERAS}")
        self._lock = threading.Lock()
        self._diagnostics = DiagnosticsReporter(process, self._get_metrics, self._get_warnings)
        matcher_settings = asdict(declare_settings(node, MatcherSettings))
        self._matcher = self._create_matcher(process, matcher_settings)

        create_publisher = node.create_publisher
        self._loop_publisher = create_publisher(msg.LoopClosure, "loop_closure", MAX_DELAY_FRAMES)
        self._descriptor_publisher = create_publisher(msg.PlaceDescriptor, "descriptor", 100)
        node.create_service(Trigger, "reset", self._on_reset)
        self._queue: FrameQueue[QueuedImage] = FrameQueue(input_settings.reliability == "reliable")
        image_kind = camera_settings.image_kind
        self._cameras = [
            CameraTopics(process, name, input_settings, image_kind, self._enqueue_image)
            for name in camera_settings.cameras or [""]
        ]
        process.add_worker(lambda: self._run_worker(process.stop_event))
        topics = " and ".join(camera.topic for camera in self._cameras)
        log.info("listening on %s, with %d keyframes", topics, len(self._matcher.map))

    def _create_matcher(self, process: NodeProcess, matcher_settings: dict[str, Any]) -> Matcher:
        return process.exit_stack.enter_context(Matcher(**matcher_settings))

    def _match_frame(self, frame: CameraFrame, right: RightImage | None) -> Result:
        return self._matcher.process(
            frame.image,
            frame.stamp_ns,
            frame.camera,
            frame.depth,
            frame_id=frame.frame_id,
            right_image=right,
        )

    def _start_session(self) -> None:
        self._matcher.reset()

    def _enqueue_image(self, queued: QueuedImage) -> None:
        self._queue.put(queued, queued.size_bytes, queued.source.name)

    def _run_worker(self, stop_event: threading.Event) -> None:
        images = self._queue.iter_items(stop_event)
        if self._input_settings.reliability == "reliable":  # a prefetched live frame would be stale
            images = prefetch(map(QueuedImage.try_decode, images))
        for queued in images:
            with self._lock:
                try:
                    self._process_frame(queued.source.read_frame(queued))
                except InputError as error:
                    self._matcher.skip_frame()
                    self._diagnostics.record_bad_frame(error, queued.source.topic)

    def _process_frame(self, frame: CameraFrame) -> None:
        source, header = frame.source, to_header(frame.stamp_ns, frame.frame_id)
        match_frame = partial(self._match_frame, self._disambiguate_frame_id(frame))
        summary = f"continuing with one camera on {source.topic}"
        result = process_with_fallback(
            match_frame, frame.right, partial(self._diagnostics.report_warning, summary)
        )
        self._publish_shared_topics(result, header)
        source.publish_result(result, header, self._matcher)
        for warning in result.problems:
            summary, _, detail = warning.partition(": ")
            self._diagnostics.report_warning(f"on {source.topic}, {summary}", detail)
        if source.is_shared:
            self._diagnostics.report_warning(
                f"several cameras publish on {source.topic}; they are distinguished by frame_id"
            )
        self._diagnostics.record_frame(frame.arrival_s, frame.stamp_ns, source.topic)
        source.publish_debug_image(frame.image, result, header, self._matcher)

    def _disambiguate_frame_id(self, frame: CameraFrame) -> CameraFrame:
        """Replace a duplicate frame id, such as a driver's default, which would merge streams."""
        source = frame.source
        owner = next(camera for camera in self._cameras if camera.frame_id == frame.frame_id)
        if owner is source:
            return frame
        self._diagnostics.report_warning(
            f"{source.topic} has the same frame_id as {owner.topic}; using {source.name!r} instead"
        )
        return replace(frame, frame_id=source.name)

    def _publish_shared_topics(self, result: Result, header: Header) -> None:
        matcher = self._matcher
        if result.keyframe and result.descriptor is not None:
            model_id = matcher.encoder.model_id
            message = to_place_descriptor(result.keyframe, result.descriptor, model_id, header)
            self._descriptor_publisher.publish(message)
        for loop in result.loops:
            self._loop_publisher.publish(to_loop_closure(loop, matcher.run))
            if loop.first_in_event:
                log.info(
                    "loop closed: frame %d matches frame %d of run %d",
                    loop.query_frame,
                    loop.match.frame,
                    loop.match.run,
                )

    def _on_reset(self, _: Any, response: Trigger.Response) -> Trigger.Response:
        with self._lock:
            try:
                self._start_session()
                response.success, response.message = True, f"started run {self._matcher.run}"
            except SiameseRosError as error:
                response.message = str(error)
        return response

    def _get_metrics(self) -> dict[str, object]:
        matcher = self._matcher
        return {
            "dropped": self._queue.dropped_count,
            "backend": matcher.encoder.backend,
            "keyframes": len(matcher.map),
            "run": matcher.run,
        }

    def _get_warnings(self) -> list[str]:
        camera_warnings = (text for camera in self._cameras for text in camera.get_warnings())
        return [*camera_warnings, self._matcher.map.store.diagnostic_message]
