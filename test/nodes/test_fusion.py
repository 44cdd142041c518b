import itertools
import time

import cv2
import numpy as np
import pytest
from sensor_msgs.msg import CameraInfo, Image

from siamese_ros.evaluation.fusion_metrics import compute_psnr
from siamese_ros.io.images.decoding import decode_message
from siamese_ros.io.messages import get_stamp_ns
from siamese_ros.nodes.messages.standard import to_camera_info, to_header
from siamese_ros.simulation.degradations import misalign_image
from siamese_ros.simulation.rigs import CAMERA
from test.robot import make_image_message, wait_until


class FusionClient:
    def __init__(self, robot, rig, **parameters):
        self.node, self._robot = robot.start_node("fusion", **parameters), robot
        self.fused = robot.record_topic(Image, "fused/image")
        self.near_publisher = robot.connect_publisher("near/image")
        self.far_publisher = robot.connect_publisher("far/image")
        self.images = rig.near, misalign_image(rig.far, 1.02, 0, (6, -4), 0.9)
        self._stamps = itertools.count(10**9, 10**8)

    def publish_pair(self, near=True, far=True, far_offset_ms=3):
        stamp_ns = next(self._stamps)
        if near:
            self.near_publisher.publish(make_image_message(self.images[0], stamp_ns))
        if far:
            self.far_publisher.publish(
                make_image_message(self.images[1], stamp_ns + far_offset_ms * 10**6)
            )
        time.sleep(0.1)
        return stamp_ns

    def publish_until_status(self, expected_text, **pair_options):
        def publish_and_check_status():
            self.publish_pair(**pair_options)
            status = self._robot.get_status("fusion")
            return expected_text in f"{status['message']} {status.get('mode')}"

        wait_until(publish_and_check_status)

    def wait_for_output(self, expected_text, **pair_options):
        """Return the next fused image after the diagnostics contain `expected_text`."""
        self.publish_until_status(expected_text, **pair_options)
        stamp_ns = self.publish_pair(**pair_options)
        wait_until(lambda: self.fused and get_stamp_ns(self.fused[-1]) >= stamp_ns)
        return decode_message(self.fused[-1])


@pytest.fixture
def client(robot, registered_pair):
    return FusionClient(robot, registered_pair, reliability="reliable")


def test_fusion_handles_dropped_frames_and_time_jump(robot, client, registered_pair):
    decisions = robot.record_topic(Image, "fused/decision")
    infos = robot.record_topic(CameraInfo, "fused/camera_info")
    robot.connect_publisher("near/camera_info", CameraInfo).publish(
        to_camera_info(CAMERA, to_header(0, ""))
    )
    time.sleep(0.2)
    stamps = [client.publish_pair(), client.publish_pair()]
    client.publish_pair(far=False)
    client.publish_pair(near=False)
    stamps.append(client.publish_pair())
    client._stamps = itertools.count(5, 10**8)
    stamps += [client.publish_pair(), client.publish_pair()]
    wait_until(lambda: len(client.fused) == len(decisions) == len(infos) == 5)
    for messages in (client.fused, decisions, infos):
        assert [message.header for message in messages] == [
            to_header(stamp, "camera") for stamp in stamps
        ]
    assert infos[0].k[0] == CAMERA.fx
    assert 20 < decode_message(decisions[-1]).mean() < 200
    assert (
        compute_psnr(decode_message(client.fused[-1]), registered_pair.sharp)
        > compute_psnr(registered_pair.near, registered_pair.sharp) + 4
    )


def test_fusion_uses_late_calibrations(robot, client, anamorphic_pair):
    pair, calibration = anamorphic_pair
    client.images = pair.near, pair.far
    np.testing.assert_array_equal(client.wait_for_output("cannot be aligned"), pair.near)
    for side, camera, tx in (("near", calibration.near, 0), ("far", calibration.far, -0.09)):
        info = to_camera_info(camera, to_header(0, side))
        info.p[3] = tx * camera.fx
        robot.connect_publisher(f"{side}/camera_info", CameraInfo).publish(info)
    assert (
        compute_psnr(client.wait_for_output("ok fusing"), pair.sharp)
        > compute_psnr(pair.near, pair.sharp) + 2
    )


def test_fusion_recovers_from_timeout_of_either_camera(client, registered_pair):
    client.publish_until_status("publishing nothing", near=False)
    assert not client.fused
    assert (
        compute_psnr(client.wait_for_output("ok fusing"), registered_pair.sharp)
        > compute_psnr(registered_pair.near, registered_pair.sharp) + 4
    )
    np.testing.assert_array_equal(
        client.wait_for_output("far timed out", far=False), registered_pair.near
    )
    assert (
        compute_psnr(
            client.wait_for_output("last valid alignment", near=False), registered_pair.far
        )
        > 35
    )
    assert (
        compute_psnr(client.wait_for_output("ok fusing"), registered_pair.sharp)
        > compute_psnr(registered_pair.near, registered_pair.sharp) + 4
    )


def test_fusion_reports_stamp_offset_and_recovers(client, registered_pair):
    np.testing.assert_array_equal(
        client.wait_for_output("far's are 40.0 ms after", far_offset_ms=40), registered_pair.near
    )
    assert (
        compute_psnr(client.wait_for_output("ok fusing"), registered_pair.sharp)
        > compute_psnr(registered_pair.near, registered_pair.sharp) + 4
    )


def test_fusion_passes_near_through_if_far_is_invalid_at_1080p(client, registered_pair):
    client.images = [cv2.resize(image, (1920, 1080)) for image in client.images]
    invalid_image = make_image_message(client.images[1], 7)
    invalid_image.encoding = "h264"
    client.far_publisher.publish(invalid_image)
    client.near_publisher.publish(make_image_message(client.images[0], 7))
    client.publish_pair()
    wait_until(lambda: len(client.fused) == 2)
    np.testing.assert_array_equal(decode_message(client.fused[0]), client.images[0])
    assert (decode_message(client.fused[1]) != client.images[0]).mean() > 0.2
    assert "far/image: encoding 'h264'" in client.node.log
