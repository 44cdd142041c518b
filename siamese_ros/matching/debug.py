"""Debug images: two consecutive frames with their correlation φ, and a loop closure."""

import cv2
import numpy as np

from siamese_ros.arrays import downscale_to_grey
from siamese_ros.matching.results import LoopClosure, Result

_SIDE_PX = 480
_HUE_COUNT = 12


def draw_closure(
    query: np.ndarray, match: np.ndarray, loop: LoopClosure, side_px: int
) -> np.ndarray:
    """Draw `query` beside `match` in BGR, each `side_px` wide, with inliers in matching colours."""
    size = np.array([side_px, np.clip(side_px * len(query) // query.shape[1], 1, side_px)])
    pair = np.hstack(
        [cv2.resize(downscale_to_grey(image, side_px), size) for image in (query, match)]
    )
    canvas = cv2.cvtColor(pair, cv2.COLOR_GRAY2BGR)
    hues = np.linspace(0, 255, _HUE_COUNT, endpoint=False).astype(np.uint8)
    colours = cv2.applyColorMap(hues, cv2.COLORMAP_HSV).reshape(-1, 3).tolist()
    for points in loop.inlier_points:
        colour = colours[int(points[0, 0] * _HUE_COUNT) % _HUE_COUNT]
        for centre in (points * size + [(0, 0), (side_px, 0)]).astype(int).tolist():
            cv2.circle(canvas, centre, side_px // 240, colour, cv2.FILLED)
    return canvas


def draw_debug_image(
    previous: np.ndarray, current: np.ndarray, result: Result, match: np.ndarray | None = None
) -> np.ndarray:
    """Draw a `result` that has a similarity, in BGR. φ is diagonal if nothing has moved.

    `match` is the keyframe's image, if `result` has a loop closure. It is then drawn instead of φ.
    """
    assert result.similarity
    half = _SIDE_PX // 2
    canvas = np.zeros((_SIDE_PX, 2 * _SIDE_PX, 3), np.uint8)
    width = min(_SIDE_PX, half * current.shape[1] // len(current) or 1)
    for top, image in ((0, previous), (half, current)):
        grey = downscale_to_grey(image, min(_SIDE_PX, half * max(image.shape[:2]) // len(image)))[
            :half
        ]
        canvas[top : top + len(grey), : grey.shape[1]] = grey[..., None]
    motion_text = f"{result.motion.travel.name}, turn {result.motion.turn.name}".lower()
    labels = [("previous", (8, 20)), (f"current: {motion_text}", (8, half + 20))]
    if result.loop and match is not None:
        closure_image = draw_closure(current, match, result.loop, width)[:half]
        for left, panel in zip((0, _SIDE_PX), np.hsplit(closure_image, 2), strict=True):
            canvas[half : half + len(panel), left : left + width] = panel
        text = f"loop to frame {result.loop.match.frame}, {result.loop.inliers} inliers"
        labels.append((text, (_SIDE_PX + 8, half + 20)))
    else:
        phi = cv2.convertScaleAbs(np.sqrt(result.similarity.phi), alpha=255)
        phi = cv2.resize(phi, (_SIDE_PX, _SIDE_PX), interpolation=cv2.INTER_NEAREST)
        canvas[:, _SIDE_PX:] = cv2.applyColorMap(phi, cv2.COLORMAP_INFERNO)
    labels.append((f"similarity {result.similarity.value:.2f}", (_SIDE_PX + 330, 20)))
    for text, origin in labels:
        cv2.putText(
            canvas, text, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.5, (80, 255, 80), 1, cv2.LINE_AA
        )
    return canvas
