from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from siamese_ros.errors import InputError
from siamese_ros.geometry.se3 import make_transform, se3_exp
from siamese_ros.geometry.timeline import StampedPose
from siamese_ros.localisation.transform_buffer import ArcTimeline, TransformBuffer, parse_pose

MS = 10**6
few_examples = settings(max_examples=30)
twists = st.tuples(*[st.floats(-1.7, 1.7)] * 6).map(np.array)
poses = twists.map(lambda x: make_transform(Rotation.from_rotvec(x[:3]).as_matrix(), 50 * x[3:]))
epochs = st.sampled_from([0, 1_800_000_000 * 10**9])


def make_namespace(field_names, values):
    return SimpleNamespace(**dict(zip(field_names, values, strict=True)))


def make_pose_fields(pose, scale=1.0):
    quaternion = Rotation.from_matrix(pose[:3, :3]).as_quat()
    return make_namespace("xyz", pose[:3, 3]), make_namespace("xyzw", scale * quaternion)


def make_message(parent, child, pose, stamp_ns=0):
    header = SimpleNamespace(
        frame_id=parent, stamp=make_namespace(["sec", "nanosec"], divmod(stamp_ns, 10**9))
    )
    transform = make_namespace(["translation", "rotation"], make_pose_fields(pose))
    return SimpleNamespace(header=header, child_frame_id=child, transform=transform)


def make_x_translation(x_m):
    return make_transform(np.eye(3), [x_m, 0, 0])


@few_examples
@given(poses, st.sampled_from([1, -1, 0.99, 1.01]))
def test_parse_pose_normalises_quaternion_sign_and_length(pose, scale):
    np.testing.assert_allclose(parse_pose(*make_pose_fields(pose, scale)), pose, atol=1e-9)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -1e300])
@pytest.mark.parametrize("index", range(7))
def test_parse_pose_rejects_non_finite_or_huge_value(index, invalid_value):
    values = [0.0] * 6 + [1.0]
    values[index] = invalid_value
    with pytest.raises(InputError, match="expected finite numbers"):
        parse_pose(make_namespace("xyz", values[:3]), make_namespace("xyzw", values[3:]))


def test_parse_pose_rejects_zero_quaternion():
    with pytest.raises(InputError, match="length 0"):
        parse_pose(*make_pose_fields(np.eye(4), scale=0))


@few_examples
@given(poses, twists, epochs, st.permutations(range(0, 1001, 125)), st.integers(0, 1000 * MS))
def test_arc_timeline_interpolates_constant_twist_in_any_insertion_order(
    start, twist, epoch, order, query_ns
):
    timeline = ArcTimeline()
    for ms in order:
        timeline.add_pose(StampedPose(epoch + ms * MS, start @ se3_exp(twist * ms / 1000)))
    expected = start @ se3_exp(twist * query_ns / 1e9)
    np.testing.assert_allclose(timeline.lookup_pose(epoch + query_ns).pose, expected, atol=1e-6)


@few_examples
@given(st.floats(10, 1e6), st.integers(0, 50 * MS))
def test_arc_timeline_does_not_interpolate_across_jump(x_m, query_ns):
    timeline = ArcTimeline()
    timeline.add_pose(StampedPose(0, make_x_translation(0)))
    timeline.add_pose(StampedPose(50 * MS, make_x_translation(x_m)))
    assert timeline.lookup_pose(query_ns).pose[0, 3] in (0, x_m)


def test_arc_timeline_returns_only_nearby_pose_outside_span_or_in_gap():
    timeline = ArcTimeline()
    with pytest.raises(InputError, match="no pose has been received"):
        timeline.lookup_pose(0)
    for seconds, x_m in ((1, 9), (1, 1), (5, 5)):  # a repeated stamp overwrites
        timeline.add_pose(StampedPose(seconds * 1000 * MS, make_x_translation(x_m)))
    assert [timeline.lookup_pose(ms * MS).pose[0, 3] for ms in (960, 1040, 4960, 5040)] == [
        1,
        1,
        5,
        5,
    ]
    for ms in (900, 3000, 5100):
        with pytest.raises(InputError, match=r"span 1\.000 to 5\.000 s"):
            timeline.lookup_pose(ms * MS)


@few_examples
@given(st.lists(st.integers(-(10**6), 10**6), max_size=5), st.integers(0, 10**6))
def test_arc_timeline_is_bounded_and_recovers_from_outlier_stamps(outliers_ms, start_ms):
    timeline = ArcTimeline(retention_s=2)
    for ms in (*outliers_ms, *range(start_ms, start_ms + 9001, 100)):
        timeline.add_pose(StampedPose(ms * MS, make_x_translation(ms / 1000)))
    first_ns, last_ns = timeline.span_ns
    assert 2000 * MS <= last_ns - first_ns <= 4100 * MS
    assert timeline.lookup_pose(last_ns - 1950 * MS).pose[0, 3] == pytest.approx(
        start_ms / 1000 + 7.05
    )


@few_examples
@given(
    st.lists(st.tuples(st.integers(0, 99), poses, st.booleans()), min_size=1, max_size=5), st.data()
)
def test_lookup_transform_matches_root_poses_in_any_tree(branches, data):
    root_poses, messages, buffer = [np.eye(4)], [], TransformBuffer()
    for child, (choice, pose, static) in enumerate(branches, 1):
        root_poses.append(root_poses[choice % child] @ pose)
        messages.append((make_message(f"/f{choice % child}", f"f{child}", pose, 7 * MS), static))
    for message in data.draw(st.permutations(messages)):
        buffer.add_transform(*message)
    target, source = (data.draw(st.integers(0, len(branches))) for _ in range(2))
    expected = np.linalg.inv(root_poses[target]) @ root_poses[source]
    np.testing.assert_allclose(
        buffer.lookup_transform(f"f{target}", f"/f{source}", 7 * MS), expected, atol=1e-8
    )


def test_lookup_transform_requires_only_connecting_edges_to_be_current():
    buffer = TransformBuffer()
    buffer.add_transform(make_message("map", "odom", make_x_translation(1), 0), static=False)
    buffer.add_transform(
        make_message("odom", "base", make_x_translation(2), 9000 * MS), static=False
    )
    buffer.add_transform(make_message("base", "camera", make_x_translation(4)), static=True)
    assert buffer.lookup_transform("odom", "camera", 9000 * MS)[0, 3] == 6
    assert [
        buffer.get_latest_stamp_ns(x, "camera") for x in ("map", "odom", "base", "unknown")
    ] == [
        0,
        9000 * MS,
        None,
        None,
    ]
    with pytest.raises(InputError, match="from 'map' to 'odom'"):
        buffer.lookup_transform("map", "camera", 9000 * MS)
    with pytest.raises(InputError, match="no transform leads from 'unknown' to 'camera'"):
        buffer.lookup_transform("unknown", "camera", 0)


@pytest.mark.parametrize(("parent", "child"), [("c", "a"), ("b", "b"), ("", "b"), ("a", "")])
def test_add_transform_rejects_cycle_or_empty_frame(parent, child):
    buffer = TransformBuffer()
    for pair in ("ab", "bc"):
        buffer.add_transform(make_message(*pair, make_x_translation(1)), static=True)
    with pytest.raises(InputError, match="has an empty frame or creates a cycle"):
        buffer.add_transform(make_message(parent, child, make_x_translation(1)), static=True)
    assert buffer.lookup_transform("a", "c", 0)[0, 3] == 2
