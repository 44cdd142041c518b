"""Multi-focus scenes synthesised from sharp photos. Images are greyscale, in [0, 1]."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from siamese_ros.simulation.defocus import apply_defocus, apply_disk_blur
from siamese_ros.simulation.textures import generate_smooth_noise
from training.fusion.objects import MaskedPhoto

IMAGE_SHAPE = (192, 192)

_BLUR_RADIUS_RANGE_PX = (1.0, 30.0)
_SHIFT_RANGE_PX = (2.0, 90.0)


@dataclass(frozen=True, eq=False)
class Scene:
    """Two images of a scene, and the all-in-focus image from the first viewpoint.

    `decision` is 1 where `first` is sharper. `mismatch` is 1 where `second` has different content.
    """

    first: np.ndarray
    second: np.ndarray
    all_in_focus: np.ndarray
    decision: np.ndarray
    mismatch: np.ndarray

    def swap_images(self) -> "Scene":
        """Return the scene with `first` and `second` exchanged."""
        return replace(self, first=self.second, second=self.first, decision=1 - self.decision)


@dataclass(frozen=True)
class Lens:
    """A defocus model. In-focus regions are blurred by `residual_scale` times `radius_px`."""

    radius_px: float
    residual_scale: float
    is_disk: bool

    @property
    def tolerance_px(self) -> float:
        """The misalignment below which a sharp image has a lower error than the blurred image."""
        return 0.8 + 0.25 * self.radius_px

    def blur_image(self, image: np.ndarray, scale: float = 1.0) -> np.ndarray:
        """Blur `image` with a radius of `scale` times `radius_px`."""
        if not (radius_px := scale * self.radius_px):
            return image
        if self.is_disk:
            return apply_disk_blur(image, radius_px)
        return cv2.GaussianBlur(image, (0, 0), radius_px / 2)

    def composite_layer(
        self, foreground: np.ndarray, mask: np.ndarray, background: np.ndarray, scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the masked `foreground`, blurred by `scale`, over `background`, and its alpha."""
        alpha = self.blur_image(mask, scale)
        return self.blur_image(mask * foreground, scale) + (1 - alpha) * background, alpha


def sample_scene(photos: Sequence[MaskedPhoto], rng: Generator) -> tuple[Scene, Lens]:
    """Return a random scene and lens. About half have parallax, a flow error or an occluder."""
    max_residual_scale = rng.uniform(0, 0.5)
    residual_scale = max_residual_scale if rng.random() < 0.25 else 0.0
    radius_px = _sample_log_uniform(rng, _BLUR_RADIUS_RANGE_PX)
    lens = Lens(radius_px, residual_scale, is_disk=rng.random() < 0.7)
    # Defocus acts on linear radiance, not on grey levels, so highlights spread more than shadows.
    gamma = rng.uniform(1.8, 3.2) if rng.random() < 0.55 else 1.0
    max_highlight_gain = rng.uniform(0, 40)
    highlight_gain = max_highlight_gain if rng.random() < 0.3 and gamma > 1 else 0.0
    sample_crop = partial(_sample_crop, photos, rng, gamma, highlight_gain)
    type_draw, defect_draw = rng.random(), rng.random()
    if type_draw < 0.52:
        scene = _make_layered_scene(sample_crop, lens, rng, has_parallax=rng.random() < 0.4)
    elif type_draw < 0.6:
        scene = _make_translucent_scene(sample_crop()[0], sample_crop()[0], lens, rng)
    else:
        make_scene = _make_smooth_depth_scene if type_draw < 0.72 else _make_hard_mask_scene
        scene = make_scene(*sample_crop(), lens, rng)
        scene = scene.swap_images() if rng.random() < 0.5 else scene
    if defect_draw < 0.15:
        scene = _add_flow_error(scene, lens, rng)
    elif defect_draw < 0.3:
        scene = _add_occluder(scene, *sample_crop(), lens, rng)
    radiances = scene.first, scene.second, scene.all_in_focus
    first, second, all_in_focus = (radiance.clip(1e-9, 1) ** (1 / gamma) for radiance in radiances)
    return replace(scene, first=first, second=second, all_in_focus=all_in_focus), lens


def sample_smooth_field(rng: Generator) -> np.ndarray:
    """Return a smooth random field of `IMAGE_SHAPE`, with a standard deviation of about 1."""
    ramp = np.linspace(-1.5, 1.5, IMAGE_SHAPE[0], dtype=np.float32)
    slope_x, slope_y = rng.normal(0, 0.7, 2).astype(np.float32)
    noise = rng.uniform(0, 0.8) * generate_smooth_noise(rng, IMAGE_SHAPE, rng.uniform(30, 150))
    return slope_x * ramp + slope_y * ramp[:, None] + noise


def translate_image(image: np.ndarray, shift_px: np.ndarray) -> np.ndarray:
    """Translate `image` by `shift_px` (x, y)."""
    transform = np.column_stack([np.eye(2), shift_px])
    return cv2.warpAffine(
        image, transform, IMAGE_SHAPE, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
    )


def _sample_log_uniform(rng: Generator, bounds: tuple[float, float]) -> float:
    return float(np.exp(rng.uniform(*np.log(bounds))))


def _sample_shift(rng: Generator) -> np.ndarray:
    angle = rng.uniform(0, 2 * np.pi)
    return _sample_log_uniform(rng, _SHIFT_RANGE_PX) * np.array([np.cos(angle), np.sin(angle)])


def _sample_crop(
    photos: Sequence[MaskedPhoto], rng: Generator, gamma: float, highlight_gain: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return a rotated and scaled crop of a photo, linearised with `gamma`, and of its mask."""
    photo = photos[int(rng.integers(len(photos)))]
    centre = rng.uniform(0.25, 0.75, 2) * photo.image.shape[::-1]
    scale = rng.choice([rng.uniform(0.6, 1), rng.uniform(1, 2.2)])
    angle_deg = rng.uniform(0, 360) if rng.random() < 0.6 else 90.0 * rng.integers(4)
    warp = cv2.getRotationMatrix2D(centre.tolist(), angle_deg, scale)
    warp[:, 2] += IMAGE_SHAPE[0] / 2 - centre
    warp_image = partial(cv2.warpAffine, M=warp, dsize=IMAGE_SHAPE, borderMode=cv2.BORDER_REFLECT)
    image = warp_image(photo.image, flags=cv2.INTER_CUBIC) / np.float32(255)
    mask = warp_image(photo.mask * 255, flags=cv2.INTER_LINEAR) > 127
    if rng.random() < 0.25:
        mask = (mask & (rng.random() < 0.5)) | (sample_smooth_field(rng) > rng.normal(0, 0.7))
    if rng.random() < 0.35:
        contrast = rng.uniform(0.15, 1)
        image = image * contrast + rng.uniform(0, 1 - contrast)
    radiance = image.clip(1e-3) ** gamma + highlight_gain * np.maximum(image - 0.93, 0)
    return radiance, mask.astype(np.float32)


def _make_smooth_depth_scene(sharp: np.ndarray, _: np.ndarray, lens: Lens, rng: Generator) -> Scene:
    """Return a scene whose depth varies smoothly."""
    depth = np.clip(0.5 + 0.5 * sample_smooth_field(rng), -0.2, 1.2)
    near, far = (apply_defocus(sharp, lens.radius_px * abs(depth - focus)) for focus in (0, 1))
    mask = (depth < 0.5).astype(np.float32)
    return Scene(near, far, far + mask * (near - far), mask, mismatch=0 * mask)


def _make_hard_mask_scene(sharp: np.ndarray, mask: np.ndarray, lens: Lens, rng: Generator) -> Scene:
    """Return a scene whose blur ends at the `mask` contour, as in the paper, or has no contour."""
    mask = mask if rng.random() < 0.7 else np.ones_like(mask)
    sharp, blurred = lens.blur_image(sharp, lens.residual_scale), lens.blur_image(sharp)
    detail = mask * (sharp - blurred)
    return Scene(blurred + detail, sharp - detail, sharp, mask, mismatch=0 * mask)


def _make_translucent_scene(
    front: np.ndarray, back: np.ndarray, lens: Lens, rng: Generator
) -> Scene:
    """Return a scene of two semi-transparent layers, as with glass or in microscopy."""
    alpha = np.clip(0.5 + 0.4 * sample_smooth_field(rng), 0, 1)
    layers = alpha * front, (1 - alpha) * back
    blurred = [lens.blur_image(layer) for layer in layers]
    first, second = (
        lens.blur_image(layers[i], lens.residual_scale) + blurred[1 - i] for i in (0, 1)
    )
    first_sharpness, second_sharpness = (
        cv2.GaussianBlur(abs(cv2.Laplacian(image, -1)), (0, 0), 8) for image in (first, second)
    )
    mask = (first_sharpness > second_sharpness).astype(np.float32)
    return Scene(first, second, second + mask * (first - second), mask, mismatch=0 * mask)


def _make_layered_scene(
    sample_crop: partial, lens: Lens, rng: Generator, has_parallax: bool
) -> Scene:
    """Return an object in front of a background. If `has_parallax`, one layer is displaced."""
    foreground, mask = sample_crop()
    background = foreground if rng.random() < 0.3 else sample_crop()[0]
    # Blur scales are (foreground, background). If `depth` > 0, neither image focuses the former.
    depth = rng.uniform(0, 0.8) if rng.random() < 0.1 + 0.3 * has_parallax else 0
    residual_scale = lens.residual_scale
    first_scales = max(residual_scale, depth), max(rng.uniform(0.6, 1.4), 1.2 * residual_scale)
    second_scales = 1 - depth, residual_scale
    if rng.random() > 0.5 + 0.25 * has_parallax:
        first_scales, second_scales = second_scales, first_scales
    first, first_alpha = lens.composite_layer(
        foreground, mask, lens.blur_image(background, first_scales[1]), first_scales[0]
    )
    min_foreground_scale = min(first_scales[0], second_scales[0])
    all_in_focus, _ = lens.composite_layer(
        foreground, mask, lens.blur_image(background, residual_scale), min_foreground_scale
    )
    decision = mask * (first_scales[0] < second_scales[0])
    decision += (1 - mask) * (first_scales[1] < second_scales[1])

    shift_px, shifts_foreground = np.round(_sample_shift(rng)), rng.random() < 0.75
    if has_parallax and shifts_foreground:
        foreground, mask = translate_image(foreground, shift_px), translate_image(mask, shift_px)
    elif has_parallax:
        background = translate_image(background, shift_px)
    second, second_alpha = lens.composite_layer(
        foreground, mask, lens.blur_image(background, second_scales[1]), second_scales[0]
    )
    if shifts_foreground:
        mismatch = np.maximum(second_alpha > 0.1, first_alpha > 0.5)
    else:
        mismatch = first_alpha < 0.5
    mismatch &= has_parallax and np.hypot(*shift_px) > lens.tolerance_px
    return Scene(first, second, all_in_focus, decision, mismatch.astype(np.float32))


def _add_flow_error(scene: Scene, lens: Lens, rng: Generator) -> Scene:
    """Displace a region of the second image, and stretch the boundary of that region."""
    field = sample_smooth_field(rng) - rng.normal(0.3, 0.6)
    weight = np.clip(field * _sample_log_uniform(rng, (1, 30)), 0, 1)
    shift_px = _sample_shift(rng).astype(np.float32) / 2
    rows, columns = np.indices(IMAGE_SHAPE, np.float32)
    map_x, map_y = columns + shift_px[0] * weight, rows + shift_px[1] * weight
    second, mismatch = (
        cv2.remap(image, map_x, map_y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
        for image in (scene.second, scene.mismatch)
    )
    mismatch = (mismatch > 0.5) | (np.hypot(*shift_px) * weight > lens.tolerance_px)
    return replace(scene, second=second, mismatch=mismatch.astype(np.float32))


def _add_occluder(
    scene: Scene, image: np.ndarray, mask: np.ndarray, lens: Lens, rng: Generator
) -> Scene:
    """Composite the masked `image` into only one of the two images of `scene`."""
    if rng.random() < 0.4:  # a small elliptical occluder
        rows, columns = np.indices(IMAGE_SHAPE) - rng.uniform(0, IMAGE_SHAPE[0], (2, 1, 1))
        mask = (np.hypot(rows, columns * rng.uniform(0.4, 2)) < rng.uniform(5, 30)).astype("f4")
    field_name = str(rng.choice(["first", "second"]))
    blur_scale = float(rng.choice([0, rng.uniform(0.3, 1)]))
    occluded, alpha = lens.composite_layer(image, mask, getattr(scene, field_name), blur_scale)
    mismatch = np.maximum(scene.mismatch, alpha > 0.15)
    return replace(scene, **{field_name: occluded}, mismatch=mismatch)
