"""Publication of `/diagnostics`, and logging of the corresponding warnings."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

from siamese_ros.errors import InputError
from siamese_ros.inference.gpu import has_gpu
from siamese_ros.io.messages import get_base_topic
from siamese_ros.nodes.runtime.process import NodeProcess

log = logging.getLogger(__name__)

_WINDOW_S = 3
_DROP_WINDOW_REPORTS = 10


class DiagnosticsReporter:
    """A 1 Hz publisher of frame statistics, with the results of `get_metrics` and `get_warnings`.

    The metrics must include `dropped` and `backend`, from which it derives additional warnings.
    """

    def __init__(
        self,
        process: NodeProcess,
        get_metrics: Callable[[], dict[str, Any]],
        get_warnings: Callable[[], list[str]],
    ) -> None:
        self._node, self._get_metrics, self._get_warnings = process.node, get_metrics, get_warnings
        self._publisher = process.node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._timings: deque[tuple[float, float]] = deque(maxlen=1000)  # (end_s, latency_s)
        self._frame_count = self._bad_frame_count = 0
        self._recent_warnings: dict[str, tuple[float, str]] = {}  # (time_s, text) by category
        self._last_stamps: dict[str, tuple[int, str]] = {}  # (stamp_ns, warning) by base topic
        self._counts = deque([(0, 0)], maxlen=_DROP_WINDOW_REPORTS + 1)  # (processed, dropped)
        process.create_steady_timer(1, self._publish_report)

    def record_frame(self, arrival_s: float, stamp_ns: int, topic: str) -> None:
        """Record a frame whose results are published. `arrival_s` is on the monotonic clock."""
        now_s = time.monotonic()
        self._timings.append((now_s, now_s - arrival_s))
        self._frame_count += 1
        camera = get_base_topic(topic)
        previous_ns = self._last_stamps[camera][0] if camera in self._last_stamps else None
        fault = "zero" if stamp_ns == 0 else "not advancing"
        warning = f"stamps on {topic} are {fault}, so they do not identify the results"
        self._last_stamps[camera] = stamp_ns, warning if stamp_ns == previous_ns else ""
        if previous_ns is not None and stamp_ns < previous_ns:
            log.warning(
                "time jumped back by %.3f s on %s; restarting from this frame",
                (previous_ns - stamp_ns) / 1e9,
                topic,
            )

    def record_bad_frame(self, error: InputError, topic: str) -> None:
        """Record a frame on `topic` that was rejected with `error`."""
        self._bad_frame_count += 1
        warning = f"dropped a bad frame on {topic}: {error}"
        self._recent_warnings["bad_frame"] = time.monotonic(), warning
        log.warning("dropped a bad frame on %s: %s", topic, error)

    def report_warning(self, summary: str, detail: object = "", once: bool = False) -> None:
        """Report a recoverable fault. `summary` is the throttling key; only `detail` may vary."""
        if once and summary in self._recent_warnings:
            return
        detail = f": {detail}" if detail else ""
        self._recent_warnings[summary] = time.monotonic(), f"{summary}{detail}"
        log.warning(summary.replace("%", "%%") + "%s", detail)  # throttled per format string

    def _check_drop_rate(self, total_dropped: int) -> str:
        self._counts.append((self._frame_count, total_dropped))
        processed, dropped = np.subtract(self._counts[-1], self._counts[0])
        if dropped <= processed:
            return ""
        return (
            f"most frames are dropped, {dropped} of the last {dropped + processed}: "
            "the input rate exceeds the processing rate"
        )

    @cached_property
    def _cpu_fallback_warning(self) -> str:
        """The warning for a node that fell back to the CPU. The back end has logged the cause."""
        cpu_requested = self._node.get_parameter("backend").value == "onnxruntime"
        if cpu_requested or not has_gpu():
            return ""
        return "running on the CPU, though there is a GPU; see the log for the cause"

    def _publish_report(self) -> None:
        now_s, node_metrics = time.monotonic(), self._get_metrics()
        drop_warning = self._check_drop_rate(node_metrics["dropped"])
        stamp_warnings = (warning for _, warning in self._last_stamps.copy().values())
        warnings = [text for text in (*self._get_warnings(), *stamp_warnings, drop_warning) if text]
        if warnings:
            log.warning("%s", "; ".join(warnings))
        if node_metrics["backend"] == "onnxruntime" and self._cpu_fallback_warning:
            warnings.append(self._cpu_fallback_warning)
        recent_warnings = self._recent_warnings.copy().values()
        warnings += [text for time_s, text in recent_warnings if now_s - time_s < _WINDOW_S]
        timings = np.array([row for row in self._timings.copy() if now_s - row[0] < _WINDOW_S])
        count = len(timings)
        metrics = {
            "rate_hz": f"{(count - 1) / np.ptp(timings[:, 0]):.1f}" if count > 1 else 0,
            "latency_ms": f"{1000 * np.median(timings[:, 1]):.2f}" if count else "",
            "frames": self._frame_count,
            "bad_frames": self._bad_frame_count,
            **node_metrics,
        }
        publish_status(self._node, self._publisher, warnings, metrics)


def publish_status(
    node: Node, publisher: Any, warnings: list[str], metrics: Mapping[str, object]
) -> None:
    """Publish `metrics` at level WARN if there are `warnings`, otherwise at level OK."""
    status = DiagnosticStatus(
        level=DiagnosticStatus.WARN if warnings else DiagnosticStatus.OK,
        name=node.get_fully_qualified_name(),
        message="; ".join(warnings) or "ok",
        values=[KeyValue(key=key, value=str(value)) for key, value in metrics.items()],
    )
    array = DiagnosticArray(status=[status])
    array.header.stamp = node.get_clock().now().to_msg()
    publisher.publish(array)
