"""Environment variables that configure DDS for large images or for localhost-only discovery."""

import os
import shutil
from pathlib import Path

from rclpy.utilities import get_rmw_implementation_identifier

_PROFILE_VARIABLE = "FASTDDS_DEFAULT_PROFILES_FILE"
_LEGACY_PROFILE_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"  # before Kilted
_PROFILE_FILES = ("DEFAULT_FASTDDS_PROFILES.xml", "DEFAULT_FASTRTPS_PROFILES.xml")
_MIN_FREE_SHM_MB = 80  # the profile's 64 MB segment plus Fast DDS overhead


def _is_before_kilted() -> bool:
    return os.environ.get("ROS_DISTRO") in ("humble", "iron", "jazzy")


def _is_fast_dds() -> bool:
    return "fastrtps" in get_rmw_implementation_identifier()


def get_profile_path() -> Path:
    """Return the path of the Fast DDS profile that matches the discovery range.

    The network profile's UDP transport would override localhost-only discovery, and the local
    profile receives nothing without it. Variables that `ROS_DISTRO` does not support are ignored.
    """
    range_is_set = os.environ.get("ROS_AUTOMATIC_DISCOVERY_RANGE") == "LOCALHOST"
    flag_is_set = os.environ.get("ROS_LOCALHOST_ONLY") == "1"
    is_humble = os.environ.get("ROS_DISTRO") == "humble"
    is_local = (range_is_set and not is_humble) or (flag_is_set and _is_before_kilted())
    return Path(__file__).parents[1] / ("fastdds_local.xml" if is_local else "fastdds_network.xml")


def apply_large_image_profile() -> str:
    """Apply the profile to this process if it uses Fast DDS without a user configuration.

    Return a warning if there is too little shared memory for the profile, otherwise "".
    """
    if not _is_fast_dds():
        return ""
    variables = (_PROFILE_VARIABLE, _LEGACY_PROFILE_VARIABLE, "FASTDDS_BUILTIN_TRANSPORTS")
    if any(map(os.environ.get, variables)) or any(Path(name).exists() for name in _PROFILE_FILES):
        return ""
    free_mb = shutil.disk_usage("/dev/shm").free >> 20
    if free_mb < _MIN_FREE_SHM_MB:
        return (
            f"/dev/shm has under {_MIN_FREE_SHM_MB} MB free ({free_mb} MB), so large images will "
            "be slow to send; in Docker, increase --shm-size"
        )
    variable = _LEGACY_PROFILE_VARIABLE if _is_before_kilted() else _PROFILE_VARIABLE
    os.environ[variable] = str(get_profile_path())
    return ""


def get_image_loss_hint() -> str:
    """Return the remedy for a best-effort publisher whose images are never received."""
    if not _is_fast_dds():
        return "Large best-effort images are often lost: make the camera reliable or compressed"
    return (
        "Fast DDS loses best-effort images over 512 KB: start the camera with "
        f"{_PROFILE_VARIABLE}={get_profile_path()} (before Kilted, "
        f"{_LEGACY_PROFILE_VARIABLE}), or make it reliable or compressed"
    )


def isolate_ros_domain() -> None:
    """Restrict this process and its children to localhost and a domain id derived from its pid."""
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    os.environ.pop("ROS_STATIC_PEERS", None)
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    os.environ["ROS_DOMAIN_ID"] = str(20 + os.getpid() % 80)
