import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import settings

from siamese_ros.simulation.rigs import Rig
from siamese_ros.simulation.sequences import make_block_sequence
from test.stereo import make_anamorphic_rig

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The hub client passes this timeout to epoll, which raises `OverflowError` above 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 3600:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "3600"


@pytest.fixture(scope="session")
def data_directory():
    directory = Path(os.environ.get("SIAMESE_ROS_DATA", ""))
    if not (directory / "sequences").is_dir():
        pytest.skip("set SIAMESE_ROS_DATA to the directory of the public data sets")
    return directory


@pytest.fixture(scope="session")
def synthetic_frames():
    """The frames of the demo's synthetic sequence, rendered once."""
    return list(make_block_sequence())


@pytest.fixture(scope="session")
def registered_pair():
    """A synthetic zero-baseline image pair, with its all-in-focus ground truth."""
    return Rig(0, baseline_m=0).render_frame()


@pytest.fixture(scope="session")
def anamorphic_pair():
    """A synthetic image pair whose far camera has non-square pixels, and its calibration."""
    return make_anamorphic_rig()


@pytest.fixture(scope="session")
def sequence_directory(synthetic_frames, tmp_path_factory):
    """The demo's synthetic sequence in the KITTI layout, with ground-truth poses."""
    directory = tmp_path_factory.mktemp("sequence")
    (directory / "images").mkdir()
    for index, frame in enumerate(synthetic_frames):
        grey = cv2.cvtColor(frame.image, cv2.COLOR_BGR2GRAY)
        cv2.imwrite(str(directory / "images" / f"{index:06d}.png"), grey)
    stamps_s = [frame.stamp_ns / 1e9 for frame in synthetic_frames]
    poses = [frame.world_from_camera[:3].ravel() for frame in synthetic_frames]
    np.savetxt(directory / "times.txt", stamps_s, "%.1f")
    np.savetxt(directory / "poses.txt", poses)
    (directory / "calib.txt").write_text("P0: 300 0 239.5 0 0 300 134.5 0 0 0 1 0\n")
    return directory
