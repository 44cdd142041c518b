"""The plots of the loop closure report."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from siamese_ros.evaluation.ground_truth import MatchLabel
from siamese_ros.evaluation.metrics import (
    LabelledSession,
    align_positions,
    compute_relative_yaws_deg,
)
from siamese_ros.evaluation.replay import ReplayLog

_BLUE, _GREY, _AMBER = "#2563b0", "#a5acb8", "#d9a013"
_LABEL_COLOURS = {
    MatchLabel.TRUE_POSITIVE: "#1a8a4a",
    MatchLabel.IGNORED: _AMBER,
    MatchLabel.FALSE_POSITIVE: "#d22f2f",
}
_MAX_UNBINNED_FRAMES = 2000  # Five points per pixel column. More would be overplotted.
_BIN_COUNT = 100


def plot_session(session: LabelledSession) -> dict[str, Figure]:
    """Return every figure for which `session` has data, keyed by title."""
    log, poses, bin_size = session.log, session.poses, _compute_bin_size(session.log)
    axes_by_title = {}
    if poses is not None:
        axes_by_title["Trajectory and loops"] = _plot_loops(log, session.match_labels, poses)
    if session.revisits:
        axes_by_title["Precision and recall"] = _plot_precision_recall(session)
    if len(log.descriptors) > 1:
        axes_by_title["Similarity matrix"] = _plot_similarity_matrix(log)
    axes_by_title["Similarity and loop score"] = _plot_scores(log, bin_size)
    if any(entry.yaw_pitch_roll_deg for entry in log.entries):
        axes_by_title["Yaw"] = _plot_yaw(log, bin_size, poses)
    axes_by_title["Latency"] = _plot_latency(log, bin_size)
    return _finalise_figures(axes_by_title)


def plot_trajectories(
    odometry: np.ndarray, corrected: np.ndarray, reference: np.ndarray | None
) -> dict[str, Figure]:
    """Plot the base poses `odometry` and `corrected` (N, 4, 4) in the x-y plane.

    `odometry` is aligned at the first common pose, and `reference` (N, 3, 4) by least squares.
    """
    axes = _create_axes("x (m)", "y (m)")
    valid_indices = np.flatnonzero(np.isfinite(odometry + corrected)[:, 0, 0])
    if len(valid_indices):
        start_index = valid_indices[0]
        odometry = corrected[start_index] @ np.linalg.inv(odometry[start_index]) @ odometry
    if reference is not None:
        positions = align_positions(reference[..., 3], corrected[:, :3, 3])
        axes.plot(*positions.T[:2], color=_GREY, linewidth=3, label="ground truth")
    axes.plot(*odometry[:, :2, 3].T, color=_AMBER, linewidth=1, label="odometry")
    axes.plot(*corrected[:, :2, 3].T, color=_BLUE, linewidth=1, label="corrected")
    axes.set_aspect("equal", adjustable="datalim")
    return _finalise_figures({"Odometry and corrected trajectory": axes})


def _finalise_figures(axes_by_title: dict[str, Any]) -> dict[str, Figure]:
    for axes in axes_by_title.values():
        if axes.get_legend_handles_labels()[0]:
            axes.legend(
                loc="lower left",
                bbox_to_anchor=(0, 0.99),
                ncol=4,
                frameon=False,
                fontsize=9,
                columnspacing=1,
                handlelength=1,
            )
    return {title: axes.figure for title, axes in axes_by_title.items()}


def _create_axes(x_label: str, y_label: str) -> Any:
    axes = Figure((4.6, 3.5)).add_axes((0.19, 0.14, 0.78, 0.76))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.locator_params(nbins=5)
    return axes


def _get_column(log: ReplayLog, field_name: str) -> np.ndarray:
    return np.array([getattr(entry, field_name) for entry in log.entries], float)


def _plot_loops(log: ReplayLog, labels: dict[int, MatchLabel], poses: np.ndarray) -> Any:
    x_axis, y_axis = sorted(np.argsort(np.nanstd(poses[:, :, 3], axis=0))[1:])
    points = poses[:, (x_axis, y_axis), 3]
    axes = _create_axes(f"{'xyz'[x_axis]} (m)", f"{'xyz'[y_axis]} (m)")
    axes.plot(*points.T, color=_GREY)
    axes.set_aspect("equal", adjustable="datalim")
    loop_pairs = [
        (entry.frame, entry.match)
        for entry in log.entries
        if entry.loop and entry.match_session_id == log.session_id
    ]
    for label, colour in _LABEL_COLOURS.items():
        if pairs := [pair for pair in loop_pairs if labels[pair[0]] is label]:
            segments = points[np.array(pairs)]
            axes.add_collection(LineCollection(segments, colors=colour, linewidths=0.8))
            axes.plot(*segments[:, 0].T, ".", color=colour, label=f"{len(pairs)} {label.value}")
    return axes


def _plot_precision_recall(session: LabelledSession) -> Any:
    precision, recall = session.compute_precision_recall()
    axes = _create_axes("recall", "precision")
    axes.plot(recall, precision, color=_BLUE)
    axes.set(xlim=(0, 1.03), ylim=(0, 1.03))
    return axes


def _plot_similarity_matrix(log: ReplayLog) -> Any:
    """Plot the cosine similarity of descriptors, centred to remove their common component."""
    axes, indices = _create_axes("frame", "frame"), np.array(list(log.descriptors))
    descriptors = np.array(list(log.descriptors.values()))
    centred = np.zeros((indices[-1] // log.stride + 1, descriptors.shape[1]), np.float32)
    centred[indices // log.stride] = descriptors - descriptors.mean(axis=0)
    centred /= np.linalg.norm(centred, axis=1, keepdims=True) + 1e-6
    end_index = len(centred) * log.stride
    extent = (0, end_index, end_index, 0)
    heatmap = axes.imshow(centred @ centred.T, "magma", vmin=0, vmax=1, extent=extent)
    axes.figure.colorbar(heatmap, label="descriptor cosine similarity")
    return axes


def _compute_bin_size(log: ReplayLog) -> int:
    """Return the number of frames per point of a time-series plot."""
    frame_count = len(log.entries)
    return 1 if frame_count <= _MAX_UNBINNED_FRAMES else math.ceil(frame_count / _BIN_COUNT)


def _create_time_axes(bin_size: int, y_label: str) -> Any:
    axes = _create_axes("frame" if bin_size == 1 else f"frame, in bins of {bin_size:,}", y_label)
    if bin_size > 1:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return axes


def _reduce_bins(
    values: np.ndarray, bin_size: int, reduce: Callable
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre index of every bin, and `reduce` applied to its non-NaN `values`."""
    starts = np.arange(0, len(values), bin_size)
    bins = (samples[~np.isnan(samples)] for samples in np.split(values, starts[1:]))
    reduced = [reduce(samples) if len(samples) else np.nan for samples in bins]
    centres = (starts + np.minimum(starts + bin_size, len(values)) - 1) / 2
    return centres, np.array(reduced)


def _plot_series(axes: Any, values: np.ndarray, bin_size: int, colour: str, label: str) -> None:
    """Plot the per-bin median of `values`, with a band from the 5th to the 95th percentile."""
    axes.plot(*_reduce_bins(values, bin_size, np.median), color=colour, linewidth=0.8, label=label)
    if bin_size > 1:
        centres, p5 = _reduce_bins(values, bin_size, lambda samples: np.percentile(samples, 5))
        _, p95 = _reduce_bins(values, bin_size, lambda samples: np.percentile(samples, 95))
        axes.fill_between(centres, p5, p95, color=colour, alpha=0.3, linewidth=0, label="5–95%")


def _plot_scores(log: ReplayLog, bin_size: int) -> Any:
    axes = _create_time_axes(bin_size, "")
    _plot_series(axes, _get_column(log, "similarity"), bin_size, _GREY, "to the previous frame")
    # The per-bin maximum keeps an isolated loop closure visible.
    centres, max_scores = _reduce_bins(_get_column(log, "score"), bin_size, np.max)
    axes.plot(centres, max_scores, ".", markersize=3, color=_BLUE, label="best match")
    axes.set_ylim(-0.03, 1.03)
    return axes


def _plot_yaw(log: ReplayLog, bin_size: int, poses: np.ndarray | None) -> Any:
    axes = _create_time_axes(bin_size, "yaw per frame (°)")
    yaws_deg = np.array([(entry.yaw_pitch_roll_deg or [np.nan])[0] for entry in log.entries])
    label = "estimate"
    if poses is not None and bin_size == 1:
        axes.plot(compute_relative_yaws_deg(poses), color=_GREY, linewidth=3, label="ground truth")
    elif poses is not None:  # Two percentile bands would overlap, so plot the difference.
        yaws_deg, label = yaws_deg - compute_relative_yaws_deg(poses), "estimation error"
    _plot_series(axes, yaws_deg, bin_size, _BLUE, label)
    return axes


def _plot_latency(log: ReplayLog, bin_size: int) -> Any:
    axes, latencies_ms = _create_time_axes(bin_size, "ms"), _get_column(log, "latency_ms")
    if bin_size > 1:
        _plot_series(axes, latencies_ms, bin_size, _BLUE, "median")
    centres, max_latencies_ms = _reduce_bins(latencies_ms, bin_size, np.max)
    label = "maximum" if bin_size > 1 else None
    axes.plot(centres, max_latencies_ms, ".", markersize=2, color=_BLUE, label=label)
    axes.set_ylim(bottom=0)
    return axes
