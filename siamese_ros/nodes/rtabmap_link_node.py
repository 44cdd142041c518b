"""The adapter node that sends loop closures to RTAB-Map's `add_link` service."""

import logging
import time
from functools import partial
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.exceptions import InvalidServiceNameException
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rtabmap_msgs.srv import AddLink, GetMap
from tf2_msgs.msg import TFMessage

from siamese_ros.errors import InputError
from siamese_ros.localisation.rtabmap import Link
from siamese_ros.localisation.rtabmap_linker import Linker, RtabmapSettings
from siamese_ros.msg import LoopClosure
from siamese_ros.nodes.messages.rtabmap import parse_closure, parse_graph, to_link_message
from siamese_ros.nodes.runtime.diagnostics import publish_status
from siamese_ros.nodes.runtime.parameters import declare_settings
from siamese_ros.nodes.runtime.process import NodeProcess

log = logging.getLogger(__name__)

_GRAPH_REQUEST = GetMap.Request(global_map=False, optimized=False, graph_only=True)
_MIN_BACKOFF_S, _BACKOFF_FACTOR = 1, 4  # RTAB-Map suspends mapping while it serves the graph
_RESPONSE_TIMEOUT_S = 30
_WARNING_LIFETIME_S = 10


class RtabmapLinkNode:
    """A client with one request in flight: get the graph, add its links, get the graph again."""

    def __init__(self, process: NodeProcess) -> None:
        self._node = node = process.node
        settings = declare_settings(node, RtabmapSettings)
        self._linker = Linker(settings, self._report_warning)
        self._link_queue: list[Link] = []
        self._pending_call: Any = None  # (client, future)
        self._call_start_s = self._backoff_end_s = 0.0
        self._recent_warnings: dict[str, tuple[float, str]] = {}  # (time_s, text) by summary

        server = settings.rtabmap_node
        try:
            self._map_client = node.create_client(GetMap, f"{server}/get_map_data")
            self._link_client = node.create_client(AddLink, f"{server}/add_link")
        except InvalidServiceNameException as error:
            raise InputError(f"rtabmap_node is {server!r}; expected a valid ROS name") from error
        best_effort = QoSProfile(depth=1000, reliability=ReliabilityPolicy.BEST_EFFORT)
        latched = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        node.create_subscription(TFMessage, "/tf", partial(self._on_tf, False), best_effort)
        node.create_subscription(TFMessage, "/tf_static", partial(self._on_tf, True), latched)
        node.create_subscription(LoopClosure, "loop_closure", self._on_closure, 1000)
        self._status_publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        process.create_steady_timer(0.1, self._send_next_request)
        process.create_steady_timer(1, self._publish_report)

    def _on_tf(self, static: bool, message: TFMessage) -> None:
        for transform in message.transforms:
            try:
                self._linker.odometry_history.add_transform(transform, static)
            except InputError as error:
                detail = f"to {transform.child_frame_id!r}, {error}"
                self._report_warning("dropped a transform", detail)

    def _on_closure(self, message: LoopClosure) -> None:
        try:
            self._linker.add_closure(parse_closure(message), time.monotonic())
        except InputError as error:
            self._linker.drop_closure(error)

    def _send_next_request(self) -> None:
        now_s = time.monotonic()
        if self._pending_call:
            client, future = self._pending_call
            if future.done():
                if client is self._map_client:
                    self._link_queue = self._linker.select_links(
                        parse_graph(future.result().data), now_s
                    )
                    elapsed_s = time.monotonic() - self._call_start_s
                    self._backoff_end_s = now_s + max(_MIN_BACKOFF_S, _BACKOFF_FACTOR * elapsed_s)
            elif now_s - self._call_start_s < _RESPONSE_TIMEOUT_S:
                return
            else:
                client.remove_pending_request(future)
                self._link_queue.clear()  # the node ids are invalid if RTAB-Map was restarted
                summary = f"RTAB-Map did not respond within {_RESPONSE_TIMEOUT_S} s"
                self._report_warning(summary, client.srv_name)
        self._pending_call, self._call_start_s = None, now_s
        if self._link_queue:
            request = AddLink.Request(link=to_link_message(self._link_queue.pop(0)))
            self._pending_call = self._link_client, self._link_client.call_async(request)
        elif (
            self._linker.pending_count
            and now_s >= self._backoff_end_s
            and not self._check_services()
        ):
            self._pending_call = self._map_client, self._map_client.call_async(_GRAPH_REQUEST)

    def _check_services(self) -> str:
        """Return a warning that names an unavailable service, or "" if both are available."""
        for client in (self._link_client, self._map_client):
            if not client.service_is_ready():
                name = self._node.resolve_service_name(client.srv_name)
                return f"no server for {name}; start RTAB-Map, or set rtabmap_node"
        return ""

    def _report_warning(self, summary: str, detail: object) -> None:
        self._recent_warnings[summary] = time.monotonic(), f"{summary}: {detail}"
        log.warning(summary + ": %s", detail)  # throttled per format string

    def _publish_report(self) -> None:
        warnings = [
            text
            for text in (self._check_services(), self._linker.odometry_history.warning_message)
            if text
        ]
        if warnings:
            log.warning("cannot add links: %s", "; ".join(warnings))
        now_s, recent = time.monotonic(), self._recent_warnings.values()
        warnings += [text for time_s, text in recent if now_s - time_s < _WARNING_LIFETIME_S]
        metrics = {**self._linker.counts, "pending": self._linker.pending_count}
        publish_status(self._node, self._status_publisher, warnings, metrics)
