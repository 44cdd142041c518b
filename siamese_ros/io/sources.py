"""Selection of the `Source` implementation for a path."""

from pathlib import Path

from siamese_ros.errors import InputError
from siamese_ros.io.bags.files import list_bag_files
from siamese_ros.io.bags.source import BagSource
from siamese_ros.io.datasets.file_names import IMAGE_SUFFIXES
from siamese_ros.io.datasets.layouts import find_asl_camera_directory
from siamese_ros.io.datasets.source import DirectorySource
from siamese_ros.io.frames import Source
from siamese_ros.io.recorded_depth import DepthOptions
from siamese_ros.io.video.source import VideoSource


def open_source(
    path: str | Path, topic: str = "", depth: DepthOptions | None = None, right_topic: str = "none"
) -> Source:
    """Open a bag, a video file, or an image or data set directory. Topics apply to bags only.

    For any source, an empty `right_topic` detects a stereo pair, and "none" disables stereo.
    """
    path, depth = Path(path).expanduser(), depth or DepthOptions()
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    if not find_asl_camera_directory(path) and list_bag_files(path):
        return BagSource(path, topic, depth, right_topic)
    if path.is_dir():
        return DirectorySource(path, depth, with_right=right_topic != "none")
    if path.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(f"{path} is a single image; specify its directory")
    return VideoSource(path)
