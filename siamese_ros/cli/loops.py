"""`siamese-ros loops`."""

import itertools
import json
import logging
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from siamese_ros.cli.options import add_settings_options
from siamese_ros.cli.running import track_progress
from siamese_ros.errors import InputError
from siamese_ros.evaluation.ground_truth import (
    GroundTruth,
    MatchListGroundTruth,
    PoseGroundTruth,
    ScoringSettings,
    TraversalPairGroundTruth,
)
from siamese_ros.evaluation.metrics import LabelledSession
from siamese_ros.evaluation.replay import replay_frames
from siamese_ros.evaluation.reports import tables
from siamese_ros.evaluation.reports.outputs import check_output_directory
from siamese_ros.files import replace_path_atomically
from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL
from siamese_ros.io.bags.source import BagSource
from siamese_ros.io.frames import Source
from siamese_ros.io.recorded_depth import DepthOptions
from siamese_ros.io.sources import open_source
from siamese_ros.io.trajectories import Trajectory, read_matches, read_pose_topic, read_poses
from siamese_ros.io.video.source import VideoSource
from siamese_ros.matching import Matcher, MatcherSettings

logger = logging.getLogger(__name__)

_GROUND_TRUTH_PANEL = "Ground truth"


class AxisConvention(str, Enum):
    """The axis convention of ground-truth poses."""

    OPTICAL = "optical"
    BODY = "body"


@add_settings_options
def detect_loops(
    context: typer.Context,
    sources: Annotated[
        list[Path], typer.Argument(help="Bags, videos or image directories, replayed in order.")
    ],
    out: Annotated[Path, typer.Option(help="Output directory.")],
    topic: Annotated[str, typer.Option(help="Image topic, if the bag has more than one.")] = "",
    depth_topic: Annotated[
        str,
        typer.Option(
            help="Depth topic, if the aligned one is not detected. `none` disables depth."
        ),
    ] = "",
    right_topic: Annotated[
        str,
        typer.Option(
            help="Right image topic, if the stereo pair is not detected. `none` disables stereo."
        ),
    ] = "",
    odometry: Annotated[
        list[Path] | None,
        typer.Option(help="TUM file of the odometry to correct, in body axes. One per source."),
    ] = None,
    odometry_topic: Annotated[
        str, typer.Option(help="Odometry topic in the bag, or /tf for odom to base_link.")
    ] = "",
    poses: Annotated[
        Path | None,
        typer.Option(help="KITTI, TUM or EuRoC pose file.", rich_help_panel=_GROUND_TRUTH_PANEL),
    ] = None,
    pose_topic: Annotated[
        str,
        typer.Option(
            help="Odometry or pose topic in the bag.", rich_help_panel=_GROUND_TRUTH_PANEL
        ),
    ] = "",
    pose_axes: Annotated[
        AxisConvention | None,
        typer.Option(
            help="Default: body for a topic and for EuRoC and TUM-VI files, otherwise optical.",
            rich_help_panel=_GROUND_TRUTH_PANEL,
        ),
    ] = None,
    truth: Annotated[
        Path | None,
        typer.Option(help="File of matching frame indices.", rich_help_panel=_GROUND_TRUTH_PANEL),
    ] = None,
    twins: Annotated[
        bool,
        typer.Option(
            "--twins",
            help="The two sources are traversals of one route, aligned frame by frame.",
            rich_help_panel=_GROUND_TRUTH_PANEL,
        ),
    ] = False,
    *,
    matcher_settings: MatcherSettings,
    scoring_settings: ScoringSettings,
) -> None:
    """Detect loops in a recording, and write report.html, summary.json, frames.csv and loops.g2o.

    With odometry, also write the corrected trajectory.tum and the pose graph, graph.g2o.
    """
    # These imports are local, because Matplotlib would slow the start-up of all commands.
    from siamese_ros.evaluation.reports.loops import LoopReport
    from siamese_ros.evaluation.reports.plots import plot_session, plot_trajectories

    has_odometry = bool(odometry or odometry_topic)
    input_paths = (
        *sources,
        *(odometry or ()),
        poses,
        truth,
        matcher_settings.map_path,
        matcher_settings.mask,
        matcher_settings.model,
    )
    check_output_directory(out, map(Path, filter(None, input_paths)), has_odometry)
    # An explicit --depth-unit-m overrides the recording's unit, even if it equals the default.
    has_depth_unit = getattr(context.get_parameter_source("depth_unit_m"), "name", "") != "DEFAULT"
    depth = DepthOptions(depth_topic, matcher_settings.depth_unit_m if has_depth_unit else None)
    frame_sources = [open_source(path, topic, depth, right_topic) for path in sources]
    has_bag = any(isinstance(source, BagSource) for source in frame_sources)
    for option, name in (("--depth-topic", depth_topic), ("--right-topic", right_topic)):
        if name not in ("", "none") and not has_bag:
            raise InputError(f"{option} {name} requires a bag, but no source is a bag")
    if sum(map(bool, (poses, pose_topic, truth, twins))) > 1:
        raise InputError("--poses, --pose-topic, --truth and --twins are mutually exclusive")
    true_trajectory = _read_true_trajectory(frame_sources, poses, pose_topic)
    if pose_topic and not pose_axes:
        pose_axes = AxisConvention.BODY
    extrinsics = _compute_extrinsics(frame_sources[0], true_trajectory, pose_axes)
    build_ground_truth = _make_ground_truth_factory(
        frame_sources, true_trajectory, extrinsics, truth, twins, scoring_settings
    )
    if has_odometry:  # Only these imports require GTSAM.
        from siamese_ros.cli.localising import Localiser, load_odometry, localise_sources
        from siamese_ros.evaluation.reports.trajectories import (
            summarise_trajectories,
            write_graph,
            write_trajectory,
        )

        source_odometry = load_odometry(frame_sources, odometry or [], odometry_topic)
    out.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryFile(dir=out) as spool_file, ExitStack() as exit_stack:
        if has_odometry:
            localiser = exit_stack.enter_context(Localiser(**asdict(matcher_settings)))
            matcher = localiser.matcher
            report = LoopReport(matcher, spool_file)
            log, trajectories = localise_sources(
                localiser, frame_sources, source_odometry, report.add_frame
            )
        else:
            matcher = exit_stack.enter_context(Matcher(**asdict(matcher_settings)))
            report = LoopReport(matcher, spool_file)
            streams = (source.read_frames(grey=True) for source in frame_sources)
            frame_count = sum(map(len, frame_sources))
            frames = track_progress(itertools.chain.from_iterable(streams), frame_count)
            log = replay_frames(matcher, frames, report.add_frame)
        ground_truth = build_ground_truth([entry.stamp_ns for entry in log.entries])
        session = LabelledSession(log, ground_truth)
        summary = tables.summarise_session(session, matcher)
        plots = plot_session(session)

        def stage_output(name: str) -> Path:
            return exit_stack.enter_context(replace_path_atomically(out / name))

        if has_odometry:
            final_poses = trajectories.final
            summary |= summarise_trajectories(trajectories, session.poses)
            plots = plot_trajectories(trajectories.odometry, final_poses, session.poses) | plots
            write_trajectory(stage_output("trajectory.tum"), log, final_poses)
            write_graph(stage_output("graph.g2o"), localiser.graph)
        stage_output("summary.json").write_text(json.dumps(summary, indent=2) + "\n")
        tables.write_frames(stage_output("frames.csv"), session)
        tables.write_g2o(stage_output("loops.g2o"), log)
        subtitle = ", ".join(path.resolve().name for path in sources)
        report.write_html(stage_output("report.html"), subtitle, session, summary, plots)
    print(json.dumps(summary, indent=2))


def _read_true_trajectory(
    sources: list[Source], path: Path | None, topic: str
) -> Trajectory | None:
    if not topic:
        return read_poses(path) if path else None
    bags = [source.bag for source in sources if isinstance(source, BagSource)]
    if not bags:
        raise InputError(f"--pose-topic {topic} requires a bag, but no source is a bag")
    return read_pose_topic(bags, topic)


def _compute_extrinsics(
    source: Source, trajectory: Trajectory | None, axes: AxisConvention | None
) -> tuple[np.ndarray, bool]:
    """Return the camera pose (4, 4) in the frame of the sensor that `trajectory` tracks.

    The flag is True if the pose is known, and False if it is assumed.
    """
    sensor_from_body = trajectory.sensor_from_body if trajectory else None
    identity = np.eye(4)
    if axes is AxisConvention.OPTICAL or (axes is None and sensor_from_body is None):
        return identity, True
    if source.body_from_camera is not None:
        if sensor_from_body is None:
            sensor_from_body = identity
        return sensor_from_body @ source.body_from_camera, True
    if axes is AxisConvention.BODY:
        return BODY_FROM_OPTICAL, False
    logger.warning(
        "the poses are of an IMU, and the recording has no camera extrinsics; the ego-motion and "
        "loop pose errors are valid only if the IMU and camera axes coincide"
    )
    return identity, False


def _make_ground_truth_factory(
    sources: list[Source],
    trajectory: Trajectory | None,
    extrinsics: tuple[np.ndarray, bool],
    match_list_path: Path | None,
    is_traversal_pair: bool,
    settings: ScoringSettings,
) -> Callable[[list[int | None]], GroundTruth | None]:
    """Return a function from frame stamps to ground truth. Checks without stamps run now."""
    if is_traversal_pair and len(sources) != 2:
        raise InputError(f"--twins requires two sources, but received {len(sources)}")
    traversal_pair = TraversalPairGroundTruth(*map(len, sources)) if is_traversal_pair else None
    pairs = read_matches(match_list_path) if match_list_path else None

    # The length of a video is only an estimate, so it cannot be validated in advance.
    if not any(isinstance(source, VideoSource) for source in sources):
        frame_count = sum(map(len, sources))
        if trajectory:
            trajectory.check_count(frame_count)
        if pairs is not None:
            MatchListGroundTruth(pairs, frame_count, str(match_list_path))

    def build_ground_truth(stamps_ns: list[int | None]) -> GroundTruth | None:
        if trajectory:
            sensor_from_camera, has_extrinsics = extrinsics
            poses = trajectory.interpolate_poses(stamps_ns) @ sensor_from_camera
            return PoseGroundTruth(poses, settings.resolve_thresholds(poses), has_extrinsics)
        if pairs is not None:
            return MatchListGroundTruth(pairs, len(stamps_ns), str(match_list_path))
        return traversal_pair

    return build_ground_truth
