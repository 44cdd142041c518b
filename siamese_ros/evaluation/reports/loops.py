"""The `report.html` of `siamese-ros loops`."""

from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
from matplotlib.figure import Figure

from siamese_ros.arrays import downscale_to_grey
from siamese_ros.evaluation.ground_truth import MAX_ROTATION_ERROR_DEG, MatchLabel, PoseGroundTruth
from siamese_ros.evaluation.metrics import LabelledSession
from siamese_ros.evaluation.pose_error import PoseError, compute_closure_errors
from siamese_ros.evaluation.replay import FrameRecord
from siamese_ros.evaluation.reports.page import (
    encode_data_uri,
    encode_figure_uri,
    encode_thumbnail,
    write_page,
)
from siamese_ros.evaluation.reports.tables import format_pose_kind
from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL
from siamese_ros.io.frames import Frame
from siamese_ros.matching import LoopClosure, Matcher, PoseKind, Result
from siamese_ros.matching.debug import draw_closure
from siamese_ros.matching.loop_closure_buffer import MAX_DELAY_FRAMES
from siamese_ros.matching.results import compute_body_angles_deg

_THUMBNAIL_SIDE_PX = 240
_MAX_PAIR_COUNT = 600  # Limits the number of images that the browser must load.
# The caption and format string of every displayed key of `summary.json`.
_STATISTIC_FORMATS = {
    "frames": ("Frames", "{:,}"),
    "skipped": ("Skipped", "{:,}"),
    "keyframes": ("Keyframes", "{:,}"),
    "loops": ("Loop closures", "{:,}"),
    "metric_loops": ("With metric pose", "{:,}"),
    "recall": ("Recall", "{:.1%}"),
    "false_loops": ("False loops", "{:,}"),
    "loop_rotation_error_median_deg": ("Median loop rotation error", "{:.2f}°"),
    "loop_rotation_within_5_deg": ("Loop rotations within 5°", "{:.1%}"),
    "loop_position_error_median_m": ("Median loop position error", "{:.3f} m"),
    "loop_in_95_region": ("Loop poses in the 95% region", "{:.1%}"),
    "yaw_error_median_deg": ("Median yaw error between frames", "{:.3f}°"),
    "odometry_error_rms_m": ("Odometry RMSE", "{:.3f} m"),
    "path_error_rms_m": ("Corrected RMSE", "{:.3f} m"),
    "latency_median_ms": ("Median latency", "{:.1f} ms"),
}


class LoopReport:
    """A report builder that stores query thumbnails in `spool_file` to bound its memory use.

    Only the loop closures that the page displays are drawn.
    """

    def __init__(self, matcher: Matcher, spool_file: IO[bytes]) -> None:
        self._matcher, self._spool_file = matcher, spool_file
        self._spool_offsets: dict[int, int] = {}  # By query frame index.
        self._recent_thumbnails: dict[int, np.ndarray] = {}

    def add_frame(self, frame: Frame, result: Result) -> None:
        """Retain a thumbnail of `frame` while a delayed loop closure can still refer to it."""
        thumbnails = self._recent_thumbnails
        thumbnails[result.frame] = downscale_to_grey(frame.image, _THUMBNAIL_SIDE_PX)
        for loop in result.loops:
            self._spool_offsets[loop.query_frame] = self._spool_file.tell()
            np.save(self._spool_file, cv2.imencode(".jpg", thumbnails[loop.query_frame])[1])
            np.save(self._spool_file, loop.inlier_points)
        if len(thumbnails) > MAX_DELAY_FRAMES:
            del thumbnails[next(iter(thumbnails))]

    def write_html(
        self,
        path: Path,
        subtitle: str,
        session: LabelledSession,
        summary: dict[str, Any],
        plots: dict[str, Figure],
    ) -> None:
        """Write `summary`, `plots` and the loop closures of `session` to `path`."""
        loop_entries = [entry for entry in session.log.entries if entry.loop]
        displayed_entries = _select_entries(loop_entries, session.match_labels)
        statistics = {
            caption: format_string.format(summary[key])
            for key, (caption, format_string) in _STATISTIC_FORMATS.items()
            if summary.get(key) is not None
        }
        ground_truth = session.ground_truth
        pose_truth = ground_truth if isinstance(ground_truth, PoseGroundTruth) else None
        errors = {}
        if pose_truth and pose_truth.has_orientations:
            errors = compute_closure_errors(session.log, pose_truth.poses)
        write_page(
            path,
            "loops.html",
            title="Loop closure report",
            subtitle=subtitle,
            statistics=statistics,
            plots={title: encode_figure_uri(figure) for title, figure in plots.items()},
            pose_truth=pose_truth,
            max_rotation_error_deg=MAX_ROTATION_ERROR_DEG,
            loop_count=len(loop_entries),
            pairs=[
                self._format_pair(entry, session, errors.get(entry.frame))
                for entry in displayed_entries
            ],
        )

    def _format_pair(
        self, entry: FrameRecord, session: LabelledSession, error: PoseError | None
    ) -> dict[str, str]:
        assert entry.loop
        label = session.match_labels.get(entry.frame)
        indices = f"{entry.frame} → {entry.match}"
        if entry.match_session_id != session.log.session_id:
            indices += f" of run {entry.match_session_id}"
        caption_parts = [indices, f"score {entry.score:.2f}", f"{entry.loop.inliers} inliers"]
        if entry.decided_at != entry.frame:
            caption_parts.append(f"decided at {entry.decided_at}")
        if label:
            caption_parts.append(label.value)
        return {
            "image_uri": encode_data_uri(self._render_pair(entry.loop), "jpeg"),
            "label": label.value if label else "",
            "caption": " · ".join(caption_parts),
            "pose": _format_pose(entry.loop),
            "error": _format_error(error) if error else "",
        }

    def _render_pair(self, loop: LoopClosure) -> bytes:
        self._spool_file.seek(self._spool_offsets[loop.query_frame])
        query_image = cv2.imdecode(np.load(self._spool_file), cv2.IMREAD_GRAYSCALE)
        loop = replace(loop, inlier_points=np.load(self._spool_file))
        match_image = self._matcher.map.load_image(loop.match.id)
        image = draw_closure(query_image, match_image, loop, _THUMBNAIL_SIDE_PX)
        return encode_thumbnail(image, 2 * _THUMBNAIL_SIDE_PX, quality=75)


def _format_pose(loop: LoopClosure) -> str:
    if not (pose := loop.match_from_query):
        return "no pose"
    parts = [
        "yaw {:.1f}°, pitch {:.1f}°, roll {:.1f}°".format(*compute_body_angles_deg(pose.rotation))
    ]
    if pose.translation is not None:
        xyz = ", ".join(f"{value:.2f}" for value in BODY_FROM_OPTICAL[:3, :3] @ pose.translation)
        is_metric = pose.kind is PoseKind.METRIC
        parts.insert(0, f"translation ({xyz}) m" if is_metric else f"direction ({xyz})")
    return f"{format_pose_kind(loop).replace('_', ' ')}: {' · '.join(parts)}"


def _format_error(error: PoseError) -> str:
    parts = [f"rotation error {error.rotation_error_deg:.1f}°"]
    if error.kind is None:
        return f"{parts[0]}, taken as the identity"
    if error.kind is PoseKind.METRIC:
        parts.append(f"position error {error.translation_error_m:.3f} m")
    parts.append(f"{'inside' if error.is_in_confidence_region else 'outside'} the 95% region")
    return " · ".join(parts)


def _select_entries(entries: list[FrameRecord], labels: dict[int, MatchLabel]) -> list[FrameRecord]:
    """Select up to `_MAX_PAIR_COUNT` of `entries`, sorted with false positives first.

    The priority is false positives, the first loop closure of every revisit, and a uniform sample.
    """

    def is_false_positive(entry: FrameRecord) -> bool:
        return labels.get(entry.frame) is MatchLabel.FALSE_POSITIVE

    revisit_starts = [entry for entry in entries if entry.loop and entry.loop.first_in_event]
    prioritised = [*filter(is_false_positive, entries), *revisit_starts][:_MAX_PAIR_COUNT]
    selected = {entry.frame: entry for entry in prioritised}
    remaining = [entry for entry in entries if entry.frame not in selected]
    sample_count = min(len(remaining), _MAX_PAIR_COUNT - len(selected))
    sample = [remaining[round(index)] for index in np.linspace(0, len(remaining) - 1, sample_count)]
    return sorted(
        [*selected.values(), *sample], key=lambda entry: (not is_false_positive(entry), entry.frame)
    )
