"""The fusion node."""

import logging
import threading
from dataclasses import asdict
from functools import partial

import numpy as np
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Header

from siamese_ros.errors import InputError
from siamese_ros.fusion import Fuser, FuserSettings, RigCalibration
from siamese_ros.fusion.synchroniser import FAR, NEAR, PairingSettings
from siamese_ros.io.images.decoding import decode_message
from siamese_ros.io.messages import get_stamp_ns, is_rectified
from siamese_ros.nodes.fusion_input import FusionInput, FusionJob
from siamese_ros.nodes.inputs.frame_queue import FrameQueue
from siamese_ros.nodes.inputs.subscriptions import Packet, Subscription
from siamese_ros.nodes.messages.standard import to_header, to_image
from siamese_ros.nodes.runtime.diagnostics import DiagnosticsReporter
from siamese_ros.nodes.runtime.parameters import declare_settings
from siamese_ros.nodes.runtime.process import NodeProcess
from siamese_ros.nodes.settings import InputSettings

log = logging.getLogger(__name__)


class FusionNode:
    """A node that synchronises frames on the executor thread and fuses them on a worker thread."""

    def __init__(self, process: NodeProcess) -> None:
        node = process.node
        input_settings = declare_settings(node, InputSettings)
        pairing_settings = declare_settings(node, PairingSettings)
        self._fuser = Fuser(**asdict(declare_settings(node, FuserSettings)))
        self._camera_infos: dict[int, Packet] = {}
        self._frame_id = ""
        self._warning = ""

        self._image_publisher = node.create_publisher(Image, "fused/image", 10)
        self._info_publisher = node.create_publisher(CameraInfo, "fused/camera_info", 10)
        self._decision_publisher = node.create_publisher(Image, "fused/decision", 10)

        self._queue: FrameQueue[FusionJob] = FrameQueue(input_settings.reliability == "reliable")
        self._diagnostics = DiagnosticsReporter(
            process, self._get_metrics, lambda: [*self._input.get_warnings(), self._warning]
        )
        for side, name in ((NEAR, "near/camera_info"), (FAR, "far/camera_info")):
            Subscription(process, CameraInfo, name, partial(self._camera_infos.__setitem__, side))
        self._input = FusionInput(
            process,
            input_settings,
            pairing_settings,
            on_job=self._enqueue_job,
            on_error=self._diagnostics.record_bad_frame,
        )
        process.add_worker(lambda: self._run_worker(process.stop_event))
        log.info("listening on %s and %s", *(camera.topic for camera in self._input.cameras))

    def _enqueue_job(self, job: FusionJob) -> None:
        self._queue.put(job, sum(len(packet.data) for packet in (job.near, job.far) if packet))

    def _run_worker(self, stop_event: threading.Event) -> None:
        for job in self._queue.iter_items(stop_event):
            try:
                if job.near:
                    self._process_pair(job.near, job.far)
                elif job.far:
                    self._process_far_only(job.far)
            except InputError as error:
                camera = self._input.cameras[NEAR if job.near else FAR]
                self._diagnostics.record_bad_frame(error, camera.topic)

    def _process_pair(self, near: Packet, far: Packet | None) -> None:
        """Publish the fused image, or `near` unchanged if `far` is None or invalid."""
        message = near.message
        image, self._warning = decode_message(message), ""
        weight_map: np.ndarray | int = 255
        self._frame_id = message.header.frame_id
        try:
            if far:
                far_image = decode_message(far.message)
                calibration = self._parse_calibration(image, far_image)
                fused = self._fuser.fuse(image, far_image, calibration)
                image, weight_map = fused.image, fused.weight_map
                if not fused.aligned:
                    self._warning = "the cameras cannot be aligned: passing near through"
        except InputError as error:  # the near image is still valid
            self._diagnostics.record_bad_frame(error, self._input.cameras[FAR].topic)
        arrival_s = max(packet.arrival_s for packet in (near, far) if packet)
        self._publish_result(image, weight_map, get_stamp_ns(message), arrival_s)

    def _parse_calibration(self, near: np.ndarray, far: np.ndarray) -> RigCalibration | None:
        if len(self._camera_infos) < 2:
            return None
        near_rectified, far_rectified = (is_rectified(cam.topic) for cam in self._input.cameras)
        try:
            infos = self._camera_infos[NEAR].message, self._camera_infos[FAR].message
            calibration = RigCalibration.from_infos(*infos, (near_rectified, far_rectified))
            return calibration.get_if_compatible(near, far)
        except InputError as error:
            log.warning("ignoring camera_info: %s", error)
            return None

    def _process_far_only(self, far: Packet) -> None:
        message = far.message
        image = self._fuser.warp_far_image(decode_message(message))
        if image is None:
            self._warning = "there is no alignment yet: publishing nothing"
        else:
            self._warning = "publishing far, warped by the last valid alignment"
            self._publish_result(image, 0, get_stamp_ns(message), far.arrival_s)

    def _publish_result(
        self, image: np.ndarray, weight_map: np.ndarray | int, stamp_ns: int, arrival_s: float
    ) -> None:
        header = to_header(stamp_ns, self._frame_id)
        self._publish_camera_info(header)
        self._image_publisher.publish(to_image(image, header))
        if self._decision_publisher.get_subscription_count():
            decision_map = np.full(image.shape[:2], weight_map, np.uint8)
            self._decision_publisher.publish(to_image(decision_map, header))
        self._diagnostics.record_frame(arrival_s, stamp_ns, self._input.cameras[NEAR].topic)

    def _publish_camera_info(self, header: Header) -> None:
        if NEAR in self._camera_infos:
            camera_info = deserialize_message(self._camera_infos[NEAR].data, CameraInfo)
            camera_info.header = header
            self._info_publisher.publish(camera_info)

    def _get_metrics(self) -> dict[str, object]:
        return {
            "dropped": self._queue.dropped_count,
            "backend": self._fuser.backend,
            "mode": self._input.mode.value,
        }
