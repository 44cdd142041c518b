import itertools
import time
import tracemalloc
from contextlib import suppress
from decimal import Decimal

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from siamese_ros.errors import InputError
from siamese_ros.evaluation.ground_truth import PoseGroundTruth
from siamese_ros.io import tables
from siamese_ros.io.bags.bag import Bag
from siamese_ros.io.trajectories import read_matches, read_pose_topic, read_poses
from test import bags

TUM_POSES = (
    "1700000000.123456789 1.5 2 3 0 0 0 1\n1700000001.123456789 3.5 2 3 0 0 0.7071068 0.7071068\n"
)
KITTI_POSES = "".join(f"1 0 0 {x} 0 1 0 0 0 0 1 0\n" for x in (0, 50, 2))
START_NS = 1_700_000_000_123_456_789
EXTREME_VALUES = (
    *("0", "-1", "nan", "-inf", "1e-999", "1e999", "1e25", "-4294967295", str(2**63 - 1)),
    *("1.00000000000000000001", "99999999999." + "9" * 999, "\0", "٣", ""),
)


def format_poses(*names, unit_ns=10**9, units_per_m=1, prefix_format=""):
    """Reformat `TUM_POSES` with the columns `names`: t, x y z, quaternion X Y Z W, or literals."""
    lines = []
    for line in TUM_POSES.splitlines():
        row = dict(zip("txyzXYZW", map(Decimal, line.split()), strict=True))
        prefix = prefix_format.format(*divmod(int(row["t"] * 10**9), 10**9))
        row |= {"t": row["t"] * 10**9 / unit_ns} | {axis: row[axis] * units_per_m for axis in "xyz"}
        lines.append(prefix + ",".join(str(row.get(name, name)) for name in names))
    return "\n".join(lines)


@pytest.mark.parametrize(
    "text",
    [
        TUM_POSES,
        "\ufeff" + TUM_POSES.replace("\n", "\r\n"),
        "# ground truth\n# timestamp tx ty tz qx qy qz qw\n\n" + TUM_POSES + "\n# end\n",
        "Run 7\ntime,x,y,z,qx,qy,qz,qw\n" + TUM_POSES.replace(" ", ", "),
        TUM_POSES.replace(" ", ";").replace(".", ","),
        TUM_POSES.replace(" ", "\t"),
        "# page 1\f2\u20283\n" + TUM_POSES,
        "".join(reversed(TUM_POSES.splitlines(keepends=True))),
        "t,x,y,z,qw,qx,qy,qz\n1700000000123456789,1.5,2,3,1,0,0,0\n1700000001123456789,3.5,2,3,-0.7071068,0,0,-0.7071068",
        "#timestamp [ns], p_RS_R_x [m], p_RS_R_y [m], p_RS_R_z [m], q_RS_w [], q_RS_x [], "
        "q_RS_y [], q_RS_z [], v_RS_R_x [m s^-1]\n" + format_poses(*"txyzWXYZx", unit_ns=1),
        "# Format: t x y z qw qx qy qz\n" + format_poses(*"txyzWXYZ"),
        "qx qy qz qw x (mm) y (mm) z (mm) time (ms)\n"
        + format_poses(*"XYZWxyzt", unit_ns=10**6, units_per_m=1000),
        "%time,field.header.stamp,field.header.frame_id,"
        + ",".join(f"field.pose.position.{axis}" for axis in "xyz")
        + "".join(f",field.pose.orientation.{axis}" for axis in "xyzw")
        + "\n"
        + format_poses("7", "t", "map", *"xyzXYZW", unit_ns=1),
        "sec,nanosec,posX,posY,posZ,quatW,quatX,quatY,quatZ\n"
        + format_poses(*"xyzWXYZ", prefix_format="{},{},"),
        "t,x,y,z,qw,qx,qy,qz,vx,vy,vz,speed\n" + format_poses(*"txyzWXYZxyzx"),
    ],
)
def test_read_poses_accepts_format_variants(tmp_path, text):
    (tmp_path / "poses.txt").write_text(text, "utf-8")
    trajectory = read_poses(tmp_path / "poses.txt")
    assert trajectory.stamps_ns.min() == START_NS
    start_pose, middle_pose, out_of_range_pose = trajectory.interpolate_poses(
        [START_NS, START_NS + 5 * 10**8, START_NS + 2 * 10**9]
    )
    np.testing.assert_allclose(start_pose, np.column_stack([np.eye(3), (1.5, 2, 3)]), atol=1e-6)
    np.testing.assert_allclose(middle_pose[:, 3], (2.5, 2, 3))
    np.testing.assert_allclose(
        cv2.Rodrigues(middle_pose[:, :3].copy())[0].ravel(), (0, 0, np.pi / 4), atol=1e-6
    )
    assert np.isnan(out_of_range_pose).all()


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("", "no numeric rows"),
        ("t x y z q0 q1 q2 q3\n" + TUM_POSES, "no unique column for qx, qy, qz, qw"),
        ("t x y z x y z w\n" + TUM_POSES, "no unique column for x, y, z"),
        ("# rotations are qw qx qy qz\n" + TUM_POSES, "lists qw first"),
        ("a,b,x,y,z,qx,qy,qz,qw\n" + format_poses(*"ttxyzXYZW"), "no time column"),
        (format_poses(*"txyzWXYZxyz"), "found 11 columns"),
        (TUM_POSES + "2 1 1", "line 3: found 3"),
        (TUM_POSES.replace("1700000000.123456789", "n/a"), "line 1: 'n/a'"),
        (TUM_POSES.replace("1700000001.123456789", "#REF!"), "line 2: '#REF!'"),
        (TUM_POSES.replace("3.5", "nan"), "line 2: 'nan'"),
        (TUM_POSES.replace("0 0 0 1", "0 0 0 0"), "pose 1 has an invalid rotation"),
        (TUM_POSES.replace("3.5", "1e25"), "pose 2 is over 1,000,000,000 m"),
        (KITTI_POSES.replace("1 0 0 50", "-1 0 0 50"), "pose 2 has inconsistent handedness"),
        ("2 " * 12, "pose 1 has an invalid rotation"),
        (TUM_POSES.replace("1700000000.123456789", "1700000000123"), "exceeds 4294967296 s"),
    ],
)
def test_read_poses_invalid_file_reports_cause(tmp_path, text, expected_error):
    (tmp_path / "poses.txt").write_text(text)
    with pytest.raises(InputError, match=f"poses.txt.*{expected_error}"):
        read_poses(tmp_path / "poses.txt")


def test_interpolate_poses_rejects_insufficient_coverage(tmp_path):
    (tmp_path / "poses.txt").write_text(TUM_POSES)
    with pytest.raises(InputError, match="covers only 0 of 2"):
        read_poses(tmp_path / "poses.txt").interpolate_poses([0, 10**8])


def test_interpolate_poses_returns_nan_for_missing_ground_truth(tmp_path, caplog):
    rows = [
        f"{index} " + ("NaN " * 7 if 0 < index < 9 else f"{index} 0 0 0 0 0 1")
        for index in range(10)
    ]
    (tmp_path / "groundtruthSync.txt").write_text("\n".join(rows))
    poses = read_poses(tmp_path / "groundtruthSync.txt").interpolate_poses(
        [index * 10**9 for index in range(10)]
    )
    np.testing.assert_array_equal(poses[:, 0, 3], [0, *[np.nan] * 8, 9])
    assert "poses for 2 of 10 images" in caplog.text


def test_read_matches_accepts_either_column_order(tmp_path):
    (tmp_path / "list.csv").write_text('"match","query"\r\n"3","40"\r\n41,4\r\n')
    assert read_matches(tmp_path / "list.csv").tolist() == [[40, 3], [41, 4]]


@pytest.mark.parametrize("cell", ["n/a", "#DIV/0!"])
def test_read_matches_rejects_invalid_first_row(tmp_path, cell):
    (tmp_path / "list.csv").write_text(f"query,match\n{cell},3\n41,4\n")
    with pytest.raises(InputError, match=f"line 2: '{cell}'"):
        read_matches(tmp_path / "list.csv")


def test_read_poses_accepts_globally_reflected_poses(tmp_path):
    (tmp_path / "poses.txt").write_text(KITTI_POSES.replace("0 0 1 0\n", "0 0 -1 0\n"))
    assert PoseGroundTruth(read_poses(tmp_path / "poses.txt").values).revisits == {2}


@pytest.mark.parametrize(
    "frame_index", ["-1", "1.5", "1e-999", "1.00000000000000000001", "1e25", "40"]
)
def test_read_matches_requires_distinct_integer_indices(tmp_path, frame_index):
    (tmp_path / "list.txt").write_text(f"41 4\n40 {frame_index}\n")
    with pytest.raises(InputError, match=r"list\.txt.*(not an integer|40 with itself)"):
        read_matches(tmp_path / "list.txt")


@pytest.mark.parametrize("text", [KITTI_POSES, TUM_POSES], ids=["kitti", "tum"])
@pytest.mark.filterwarnings("error")
def test_read_poses_extreme_value_returns_valid_poses_or_short_error(tmp_path, text):
    path, (first_line, remaining_lines) = tmp_path / "poses.txt", text.split("\n", 1)
    cells = first_line.split()
    for column, extreme_value in itertools.product(range(len(cells)), EXTREME_VALUES):
        row = " ".join([*cells[:column], extreme_value, *cells[column + 1 :]])
        path.write_text(f"{row}\n{remaining_lines}", "utf-8")
        try:
            trajectory = read_poses(path)
        except InputError as error:
            assert len(str(error).removeprefix(str(path))) < 150
            continue
        stamps_ns = [0] * 3 if trajectory.stamps_ns is None else trajectory.stamps_ns.tolist()
        poses = trajectory.interpolate_poses(stamps_ns)
        assert max(stamps_ns) - min(stamps_ns) < 2**63
        assert abs(poses).max() <= 1e9
        np.testing.assert_allclose(np.linalg.det(poses[..., :3]), 1)


@pytest.mark.parametrize("column", range(7))
@pytest.mark.parametrize("extreme_value", [1e300, -np.inf])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_read_pose_topic_rejects_extreme_value(tmp_path, column, extreme_value):
    values = np.eye(7)[6]
    values[column] = extreme_value
    bag = bags.write_bag(
        tmp_path / "a", [("/ground_truth", bags.make_pose_stamped(values[:3], values[3:], 0))]
    )
    with pytest.raises(InputError, match="/ground_truth: pose 1 "):
        read_pose_topic([Bag(bag)], "/ground_truth")


@pytest.mark.parametrize(
    ("token", "repeat_count", "expected_error"),
    [
        ("1", 90_000, "not a valid number"),
        ("1", 10**7, "line 1 is too long"),
        ("\0", 10**7, "line 1 is too long"),
        ("1 2\n", 10**6, "over 1,000 lines"),
    ],
)
def test_read_matches_rejects_huge_file_in_bounded_time_and_memory(
    tmp_path, monkeypatch, token, repeat_count, expected_error
):
    monkeypatch.setattr(tables, "_MAX_LINES", 1000)
    (tmp_path / "list.txt").write_text(token * repeat_count + "x 2")
    start_s = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=expected_error):
            read_matches(tmp_path / "list.txt")
        assert tracemalloc.get_traced_memory()[1] < 3e6
    finally:
        tracemalloc.stop()
    assert time.process_time() - start_s < 5


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from([*EXTREME_VALUES, *"1.x  ,;\n#", "P0:", "0 0 0 1"])))
def test_readers_arbitrary_text_returns_finite_values_or_raises(tmp_path, tokens):
    (tmp_path / "any.txt").write_text("".join(tokens), "utf-8")
    for read_values in (
        lambda path: read_poses(path).values,
        read_matches,
        lambda path: tables.read_labelled_row(path, "P0", 12),
    ):
        with suppress(InputError):
            assert np.isfinite(read_values(tmp_path / "any.txt")).all()
