"""Tests of `siamese-ros loops` on stereo recordings."""

import numpy as np
import pytest

from siamese_ros.errors import InputError
from siamese_ros.evaluation.replay import replay_frames
from siamese_ros.geometry.se3 import compute_pose_magnitude
from siamese_ros.io.frames import Frame
from siamese_ros.io.sources import open_source
from siamese_ros.io.trajectories import read_poses
from siamese_ros.matching import Matcher, PoseKind
from test import bags
from test.cli.commands import read_frame_rows, run_in_process
from test.matching.runs import get_loops_by_frame, run_frames
from test.matching.test_stereo import (
    MAP_INDICES,
    RADIAL,
    REVISIT_INDICES,
    get_sequence,
    make_rig,
    render_pair,
)
from test.stereo import make_stereo_infos

pytestmark = pytest.mark.usefixtures("disable_plots")


def write_revisit(directory):
    """Return a monocular map, and a bag of its revisit by a raw rig with a toe-in of 4°."""
    with Matcher(map_path=str(directory / "map.db")) as matcher:
        for index in MAP_INDICES:
            matcher.process(render_pair(index, RADIAL, 4)[0], index * 10**8, RADIAL)
    pairs = [render_pair(index, RADIAL, 4)[:2] for index in REVISIT_INDICES]
    messages = bags.make_stereo_messages(pairs, make_stereo_infos(make_rig(RADIAL, 4)[0]))
    return directory / "map.db", bags.write_bag(directory / "bag", messages)


def make_transform(rotation, translation):
    return np.vstack([np.column_stack([rotation, translation]), [0, 0, 0, 1]])


def compute_median_errors(loops, query_poses, match_poses):
    """Return the median translation (m) and rotation (degrees) errors of the metric `loops`."""
    errors = [
        compute_pose_magnitude(
            np.linalg.inv(query_poses[loop.query_frame])
            @ match_poses[loop.match.frame]
            @ make_transform(pose.rotation, pose.translation)
        )
        for loop in loops.values()
        if (pose := loop.match_from_query) and pose.kind == PoseKind.METRIC
    ]
    assert len(errors) > 4
    return np.median(errors, axis=0) * (1, 180 / np.pi)


def test_loops_toed_in_rig_gives_metric_poses_in_left_optical_frame(tmp_path):
    map_path, bag = write_revisit(tmp_path)
    frames = open_source(bag, right_topic="").read_frames(grey=True)
    loops = get_loops_by_frame(run_frames(frames, map_path=str(map_path), read_only=True))
    poses = get_sequence().poses
    error_m, error_deg = compute_median_errors(loops, poses[REVISIT_INDICES], poses)
    assert error_m < 0.05 and error_deg < 0.3
    arguments = "loops", bag, "--map", map_path, "--read-only", "--out", tmp_path / "out"
    for options, is_metric in (((), True), (("--right-topic", "none"), False)):
        run_in_process(*arguments, *options)
        kinds = {row["pose_kind"] for row in read_frame_rows(tmp_path / "out")}
        assert ("metric" in kinds) == is_metric


@pytest.mark.parametrize(
    "cause", ["480x200", "baseline is 0 m", "no camera_info", "disparity", "only 0 of 3"]
)
def test_loops_invalid_pair_warns_once_or_fails_if_explicit(tmp_path, caplog, cause):
    pairs, infos = [render_pair(n)[:2] for n in range(3)], make_stereo_infos(make_rig()[0])
    changes = {
        "480x200": {"pairs": [(left, right[:200]) for left, right in pairs]},
        "baseline is 0 m": {"infos": infos[:1] * 2},
        "no camera_info": {"infos": infos[:1]},
        "disparity": {"pairs": [pair[::-1] for pair in pairs]},
        "only 0 of 3": {"right_offset_ns": 30 * 10**6},
    }
    messages = bags.make_stereo_messages(**{"pairs": pairs, "infos": infos} | changes[cause])
    arguments = "loops", bags.write_bag(tmp_path / "bag", messages), "--out", tmp_path / "out"
    run_in_process(*arguments)
    (message,) = caplog.messages
    assert cause in message and "continuing with one camera" in message
    assert all(row["latency_ms"] for row in read_frame_rows(tmp_path / "out"))
    with pytest.raises(InputError, match=cause):
        run_in_process(*arguments, "--right-topic", "/stereo/right/image_raw")


def test_loops_right_topic_requires_bag(sequence_directory, tmp_path):
    with pytest.raises(InputError, match="--right-topic /right requires a bag"):
        run_in_process("loops", sequence_directory, "--right-topic", "/right", "--out", tmp_path)


def test_replay_frames_reports_excess_frame_ids_once(caplog):
    frames = [Frame(render_pair(0)[0], index, frame_id=str(index)) for index in range(20)]
    with Matcher() as matcher:
        assert len(replay_frames(matcher, frames).entries) == 20
    (message,) = caplog.messages
    assert "frame_id '8' would be camera 9" in message


def test_replay_frames_euroc_stereo_gives_metric_poses(data_directory, caplog):
    if not (directory := data_directory / "sequences" / "euroc_stereo").is_dir():
        pytest.skip("the euroc_stereo sequence is not present")
    loops = get_loops_by_frame(run_frames(open_source(directory, right_topic="").read_frames(True)))
    poses = [
        make_transform(row[:, :3], row[:, 3]) for row in read_poses(directory / "poses.txt").values
    ]
    error_m, error_deg = compute_median_errors(loops, poses, poses)
    assert error_m < 0.1 and error_deg < 2
    assert "one camera" not in caplog.text
