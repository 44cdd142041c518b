"""Pose-graph correction of odometry, and relocalisation in a saved map. Requires GTSAM."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from siamese_ros.errors import SiameseRosError

if not find_spec("gtsam"):
    raise SiameseRosError("localisation needs GTSAM: install the `localise` extra")

if TYPE_CHECKING:
    from siamese_ros.localisation.localiser import LocalisationResult, Localiser

__all__ = ["LocalisationResult", "Localiser"]


def __getattr__(name: str) -> type:
    """Import `name` lazily, so that the solver process does not import the matcher."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from siamese_ros.localisation import localiser

    return getattr(localiser, name)
