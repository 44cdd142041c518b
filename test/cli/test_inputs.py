"""Tests on the data set's recordings, which reproduce input formats from public bug reports."""

import csv
import json
import logging
import statistics

import pytest

from test.cli.commands import read_frame_rows, run_in_process

pytestmark = pytest.mark.usefixtures("disable_plots")


@pytest.mark.parametrize("case_index", range(19))
def test_loops_input_format_gives_expected_result(
    data_directory, tmp_path, monkeypatch, caplog, case_index
):
    monkeypatch.chdir(data_directory / "inputs")
    with (data_directory / "inputs/expected.csv").open() as file:
        case = list(csv.DictReader(file))[case_index]
    run_in_process("loops", *case["arguments"].split(), "--out", tmp_path)
    rows, summary = read_frame_rows(tmp_path), json.loads((tmp_path / "summary.json").read_text())
    assert summary["frames"] - summary["skipped"] >= int(case["least_frames"])
    assert rows[0]["stamp_ns"] == case["first_stamp_ns"]
    warnings = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert bool(warnings) == bool(case["warns"]), warnings
    yaws_deg = [float(row["yaw_deg"]) for row in rows if row["yaw_deg"]]
    if case["yaw_deg"] and (yaws_deg or "none" not in case["yaw_deg"]):
        assert statistics.median(yaws_deg) == pytest.approx(float(case["yaw_deg"][:3]), abs=0.15)
    if case["yaw_deg"] and "--poses" in case["arguments"]:
        assert summary["yaw_error_median_deg"] < 0.15


def test_loops_indoor_sequence_gives_metric_poses_with_default_thresholds(data_directory, tmp_path):
    directory = data_directory / "sequences/hololens_office"
    run_in_process("loops", directory, "--poses", directory / "poses.txt", "--out", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["revisit_m"], summary["left_m"], summary["false_loops"]) == (1, 1.5, 0)
    assert summary["metric_loops"] >= 10
    assert summary["loop_position_error_median_m"] < 0.1
