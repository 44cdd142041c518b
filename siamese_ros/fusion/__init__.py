"""Multi-focus fusion: computes an all-in-focus image from images focused at different depths."""

from siamese_ros.fusion.fuser import Fused, Fuser, FuserSettings
from siamese_ros.geometry.stereo_calibration import RigCalibration

__all__ = ["Fused", "Fuser", "FuserSettings", "RigCalibration"]
