"""Augmentations that add perceptual aliasing to a recording, without adding a true loop."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import cv2
import numpy as np

from siamese_ros.io.frames import Frame
from siamese_ros.simulation.conditions import overlay_object

_APPROACH_FRAME_COUNT = 12
_OBJECT_FRAME_COUNT = 9


def mirror_frames(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Flip `frames` horizontally: a different scene with the same style, layout and lighting."""
    return (replace(frame, image=cv2.flip(frame.image, 1), camera=None) for frame in frames)


def add_poster(frames: list[Frame], photo: np.ndarray) -> Iterator[Frame]:
    """Overlay `photo` on three segments of `frames`, growing to a third of the image."""
    starts = [len(frames) * eighths // 8 for eighths in (1, 4, 7)]
    steps = {start + step: step for start in starts for step in range(_APPROACH_FRAME_COUNT)}
    for index, frame in enumerate(frames):
        image = frame.image.copy()
        if index in steps:
            scale = 0.38 + 0.022 * steps[index]
            left, top = int(image.shape[1] * (0.52 + 0.005 * steps[index])), len(image) // 10
            width, height = int(image.shape[1] * scale * 0.65), int(len(image) * scale * 1.3)
            image[top : top + height, left : left + width] = cv2.resize(
                photo, (width, height), interpolation=cv2.INTER_AREA
            )
        yield replace(frame, image=image)


def _augment_two_segments(
    frames: list[Frame], length: int, augment: Callable[[np.ndarray, int, int], np.ndarray]
) -> Iterator[Frame]:
    """Apply `augment(image, segment_index, step)` to two distant segments of `length` frames."""
    starts = [len(frames) * tenths // 10 for tenths in (1, 7)]
    steps = {
        start + step: (segment_index, step)
        for segment_index, start in enumerate(starts)
        for step in range(length)
    }
    for index, frame in enumerate(frames):
        image = augment(frame.image, *steps[index]) if index in steps else frame.image
        yield replace(frame, image=image)


def add_repeated_object(
    frames: list[Frame], photo: np.ndarray, mask: np.ndarray, object_fraction: float
) -> Iterator[Frame]:
    """Move the `mask` region of `photo` across the image in two segments of `frames`."""

    def paste_object(image: np.ndarray, segment_index: int, step: int) -> np.ndarray:
        centre = complex(0.42 + 0.02 * step + 0.013 * segment_index, 0.52 + 0.01 * segment_index)
        return overlay_object(image, photo, mask, object_fraction, centre)

    return _augment_two_segments(frames, _OBJECT_FRAME_COUNT, paste_object)


def add_repeated_image(frames: list[Frame], photo: np.ndarray) -> Iterator[Frame]:
    """Replace two segments of `frames` with a full-frame pan across `photo`."""

    def crop_photo(image: np.ndarray, segment_index: int, step: int) -> np.ndarray:
        height, width = image.shape
        enlarged = cv2.resize(photo, (width * 3 // 2, height * 5 // 4))
        left, top = width * step // 20 + 7 * segment_index, height * step // 50 + 3 * segment_index
        return enlarged[top : top + height, left : left + width].copy()

    return _augment_two_segments(frames, _OBJECT_FRAME_COUNT, crop_photo)


def add_payload(frames: list[Frame], photo: np.ndarray, mask: np.ndarray) -> Iterator[Frame]:
    """Overlay the `mask` region of `photo` on all `frames`, as a large oscillating payload."""
    for index, frame in enumerate(frames):
        centre = complex(0.5 + 0.1 * np.sin(index / 2.3), 0.55 + 0.04 * np.sin(index / 1.4))
        yield replace(frame, image=overlay_object(frame.image, photo, mask, 0.45, centre))


def add_test_pattern(frames: list[Frame]) -> Iterator[Frame]:
    """Replace two segments of `frames` with a camera driver's "no signal" test pattern."""
    pattern = np.linspace(235, 16, 8).astype(np.uint8).repeat(80)[None].repeat(360, axis=0)
    pattern[270:] = pattern[270:, ::-1]
    cv2.putText(pattern, "NO SIGNAL", (140, 190), cv2.FONT_HERSHEY_SIMPLEX, 2, 255, 5)
    return _augment_two_segments(
        frames, 6, lambda image, *_: cv2.resize(pattern, image.shape[::-1])
    )


def add_stale_frames(frames: list[Frame], interval: int) -> Iterator[Frame]:
    """Repeat the image of frame 10 three times late in `frames`, `interval` frames apart."""
    stale_indices = [len(frames) * 7 // 10 + interval * repeat for repeat in range(3)]
    for index, frame in enumerate(frames):
        yield replace(frame, image=frames[10].image) if index in stale_indices else frame
