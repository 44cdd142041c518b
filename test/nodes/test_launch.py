"""Tests of the launch files. They are skipped unless launch_testing is installed."""

import subprocess
import sys
from pathlib import Path

import pytest

from siamese_ros import msg
from siamese_ros.io.messages import get_stamp_ns
from test.cli.commands import read_accepted_matches, run_expecting_success

pytest.importorskip("launch_testing", reason="ROS 2's launch tools are not installed")


@pytest.mark.parametrize("name", ["matcher", "pipeline", "localise"])
def test_launch_file_passes_launch_testing(name):
    command = [
        sys.executable,
        "-c",
        "import sys, launch_testing.launch_test as t; sys.exit(t.main())",
    ]
    completed = subprocess.run(
        [*command, Path(__file__).with_name(f"launched_{name}.py")],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert completed.returncode == 0, completed.stdout + completed.stderr
    assert completed.stderr.count("Ran 1 test") == 2


def test_replay_launch_matches_offline_loops_and_exits(robot, sequence_directory, tmp_path):
    loops = robot.record_topic(msg.LoopClosure, "loop_closure", wait=False)
    replay = robot.start_process(
        "ros2",
        "launch",
        "siamese_ros",
        "replay.launch.py",
        f"source:={sequence_directory}",
        "rate:=0",
        f"namespace:={robot.namespace}",
    )
    assert replay.process.wait(60) == 0
    run_expecting_success("loops", sequence_directory, "--out", tmp_path)
    match_stamps = (loop.match_header.stamp for loop in loops)
    online_matches = {
        get_stamp_ns(loop) // 10**8 - 1: stamp.sec * 10 + stamp.nanosec // 10**8 - 1
        for loop, stamp in zip(loops, match_stamps, strict=True)
    }
    assert online_matches == read_accepted_matches(tmp_path) != {}
    assert "ERROR" not in replay.log
