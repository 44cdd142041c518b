import pytest

from siamese_ros.simulation.odometry import compute_body_poses, simulate_odometry
from test.localisation.helpers import run_localiser
from test.matching.runs import make_frames


@pytest.fixture(scope="package")
def true_poses(synthetic_frames):
    return compute_body_poses([rendered.world_from_camera for rendered in synthetic_frames])


@pytest.fixture(scope="package")
def mapping_session(synthetic_frames, true_poses, tmp_path_factory):
    """Map the block sequence with drifting odometry; return the map path, log and trajectories."""
    path = tmp_path_factory.mktemp("mapped") / "site.db"
    return path, *run_localiser(
        make_frames(synthetic_frames), simulate_odometry(true_poses), map_path=str(path)
    )
