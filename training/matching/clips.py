"""In-memory video clips at network resolution, and frame pairs labelled by their time offset."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from siamese_ros.arrays import downscale_to_grey, resize_image
from siamese_ros.errors import InputError
from siamese_ros.evaluation.pairs import MAX_POSITIVE_GAP_NS, POSITIVE_FRACTION, PairSampler
from siamese_ros.io.frames import Frame
from siamese_ros.io.sources import open_source
from siamese_ros.mapping.features import WORKING_SIDE_PX

MAX_FRAME_COUNT = 50_000


class Clip:
    """8-bit images (N, H, W) or (N, H, W, 3), and their ascending timestamps (N,)."""

    def __init__(self, images: np.ndarray, stamps_ns: np.ndarray) -> None:
        self.images, self.stamps_ns = images, stamps_ns

    @classmethod
    def from_source(
        cls, path: Path, size: tuple[int, int], colour: bool, topic: str = ""
    ) -> "Clip":
        """Load the source at `path`, resized to `size` (width, height). Skip corrupt frames."""
        source = open_source(path, topic)
        if len(source) > MAX_FRAME_COUNT:
            raise InputError(
                f"{path} has {len(source)} frames; training accepts at most {MAX_FRAME_COUNT}"
            )
        images, stamps_ns = [], []
        for frame in source.read_frames(grey=not colour):
            if isinstance(frame, Frame):
                image = frame.image if colour else downscale_to_grey(frame.image, WORKING_SIDE_PX)
                if colour and image.ndim == 2:
                    image = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
                images.append(resize_image(image, size))
                stamps_ns.append(frame.stamp_ns)
        order = np.argsort(stamps_ns, kind="stable")
        clip = cls(np.array(images)[order], np.array(stamps_ns, np.int64)[order])
        try:
            for split in clip.split_frames(held_out_count=2):
                split.pair_samplers  # noqa: B018  (raises without positive or negative pairs)
        except InputError as error:
            raise InputError(
                f"{path} has too few frames ({len(images)}) or too low a frame rate "
                f"for training: {error}"
            ) from error
        return clip

    @cached_property
    def pair_samplers(self) -> tuple[PairSampler, PairSampler]:
        """The samplers of negative pairs and of positive pairs."""
        stamps_ns = self.stamps_ns
        return PairSampler(stamps_ns, MAX_POSITIVE_GAP_NS), PairSampler(
            stamps_ns, 1, MAX_POSITIVE_GAP_NS
        )

    def split_frames(self, held_out_count: int = 1) -> list["Clip"]:
        """Return the training split, then `held_out_count` splits of 1/6 of the frames apiece."""
        bounds = len(self.images) * np.arange(6 - held_out_count, 6) // 6
        return list(map(Clip, np.split(self.images, bounds), np.split(self.stamps_ns, bounds)))


def sample_clip(clips: Sequence[Clip], rng: Generator) -> Clip:
    """Return one of `clips`, with a probability proportional to its frame count."""
    lengths = np.array([len(clip.images) for clip in clips])
    return clips[rng.choice(len(clips), p=lengths / lengths.sum())]


def sample_temporal_pair(
    clips: Sequence[Clip], rng: Generator, positive_fraction: float = POSITIVE_FRACTION
) -> tuple[np.ndarray, np.ndarray, np.float32]:
    """Return two frames of one clip and a label, which is 1 if they are less than 0.5 s apart."""
    clip, is_positive = sample_clip(clips, rng), bool(rng.random() < positive_fraction)
    first, second = clip.images[clip.pair_samplers[is_positive].sample_pairs(rng, 1)[0]]
    if rng.random() < 0.5:
        first, second = cv2.flip(first, 1), cv2.flip(second, 1)
    return first, second, np.float32(is_positive)
