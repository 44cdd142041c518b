import json
import shutil

import numpy as np
import pytest

from siamese_ros.simulation.sequences import make_yaw_transform
from test.cli.commands import read_frame_rows, run_in_process

LAP_LENGTH = 185


@pytest.mark.parametrize(
    ("yaw_offset_deg", "expected_grade"), [(0, "right"), (45, "false"), (None, "right")]
)
def test_loops_scores_rotation(
    sequence_directory, tmp_path, disable_plots, yaw_offset_deg, expected_grade
):
    """`yaw_offset_deg` rotates the second lap's ground truth. None removes all orientations."""
    poses = np.loadtxt(sequence_directory / "poses.txt").reshape(-1, 3, 4)
    if yaw_offset_deg is None:
        poses[:, :, :3] = np.eye(3)
    else:
        poses[LAP_LENGTH - 20 :] = poses[LAP_LENGTH - 20 :] @ make_yaw_transform(yaw_offset_deg)
    indices = [*range(20), *range(60, 100, 2), *range(LAP_LENGTH, LAP_LENGTH + 15)]
    source_directory, poses_path = tmp_path / "sequence", tmp_path / "poses.txt"
    (source_directory / "images").mkdir(parents=True)
    shutil.copy(sequence_directory / "calib.txt", source_directory)
    for index in indices:
        shutil.copy(sequence_directory / f"images/{index:06d}.png", source_directory / "images")
    np.savetxt(poses_path, poses[indices].reshape(-1, 12))

    run_in_process("loops", source_directory, "--poses", poses_path, "--out", tmp_path)

    summary = json.loads((tmp_path / "summary.json").read_text())
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    grades = [row["grade"] for row in read_frame_rows(tmp_path) if row["accepted"] == "1"]
    assert set(grades) == {expected_grade}
    assert html.count(f'class="pair {expected_grade}"') == len(grades)
    assert summary["false_loops"] == grades.count("false")
    assert all(f"<b>{term}</b>" in html for term in ("Score", "Inliers", "Decided at", "Metric"))
    has_orientations = yaw_offset_deg is not None
    assert summary["truth_has_orientations"] is has_orientations
    assert ("Median loop rotation error" in html) is has_orientations
    assert html.count("<br>rotation error ") == (len(grades) if has_orientations else 0)
    if has_orientations:
        assert summary["loop_rotation_error_median_deg"] == pytest.approx(yaw_offset_deg, abs=2)
        assert round(summary["loop_rotation_within_5_deg"]) == (yaw_offset_deg == 0)
    else:
        assert summary["loop_rotation_within_5_deg"] is summary["loop_in_95_region"] is None
