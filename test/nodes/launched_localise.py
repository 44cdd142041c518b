from siamese_ros.simulation.odometry import simulate_odometry
from siamese_ros.simulation.sequences import make_block_sequence
from test.nodes import launched
from test.nodes.launched import TestExit  # noqa: F401
from test.nodes.localiser_client import (
    LocaliserClient,
    compute_ground_truth,
    is_pose_close,
    to_matrix,
)


def generate_test_description():
    return launched.include_launch_file(
        "localise.launch.py",
        image="front_camera/image,rear_camera/image",
        cameras="front,rear",
        tf="tf",
    )


class TestLocaliser(launched.RobotTestCase):
    def test_localise_launch_corrects_drift(self):
        sequence, client = (
            list(make_block_sequence()),
            LocaliserClient(self.robot, "front_camera/", "front/"),
        )
        ground_truth = compute_ground_truth(sequence)
        odometry = simulate_odometry(ground_truth)
        client.publish_extrinsics()
        client.play_sequence(sequence, odometry)
        assert is_pose_close(
            to_matrix(client.wait_for_correction()) @ odometry[-1], ground_truth[-1], 1.5, 3
        )
        assert self.robot.node.count_subscribers("rear_camera/camera_info") == 1
