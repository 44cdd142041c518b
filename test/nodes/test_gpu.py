import pytest

from siamese_ros import msg
from test.inference.fake_driver import compile_driver
from test.robot import make_image_message, wait_until


def test_matcher_falls_back_to_cpu_if_engine_build_fails(
    robot, registered_pair, tmp_path, monkeypatch
):
    pytest.importorskip("tensorrt_rtx")
    for name, value in (compile_driver(tmp_path) | {"XDG_CACHE_HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    node = robot.start_node("matcher")
    similarities = robot.record_topic(msg.Similarity, "similarity")
    publisher = robot.connect_publisher()
    for stamp_ns in (1, 2):
        publisher.publish(make_image_message(registered_pair.near, stamp_ns))
    wait_until(lambda: similarities)
    (line,) = (line for line in node.log.splitlines() if "ONNX Runtime (CPU)" in line)
    assert "WARN" in line
    assert "build failed" in line
    wait_until(lambda: "though there is a GPU" in robot.get_status("matcher")["message"])
    assert node.stop() == 0
