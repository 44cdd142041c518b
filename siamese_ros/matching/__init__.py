"""Similarity, ego-motion estimates and loop closures from a stream of images."""

from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.pose import Pose, PoseKind
from siamese_ros.mapping.keyframe import Keyframe
from siamese_ros.matching.matcher import Matcher
from siamese_ros.matching.results import (
    LoopClosure,
    Match,
    Motion,
    Result,
    Similarity,
    TranslationDirection,
    YawDirection,
)
from siamese_ros.matching.settings import MatcherSettings

__all__ = [
    "Camera",
    "Keyframe",
    "LoopClosure",
    "Match",
    "Matcher",
    "MatcherSettings",
    "Motion",
    "Pose",
    "PoseKind",
    "Result",
    "Similarity",
    "TranslationDirection",
    "YawDirection",
]
