"""The HTML report of `siamese-ros fuse`."""

from dataclasses import astuple, dataclass
from pathlib import Path

import cv2
import numpy as np

from siamese_ros.arrays import resize_image
from siamese_ros.evaluation.fusion_metrics import METRIC_NAMES, MIN_SIDE_PX, score_fusion
from siamese_ros.evaluation.reports.page import encode_data_uri, encode_thumbnail, write_page
from siamese_ros.fusion import Fused

_TITLE = "Fusion report"
_THUMBNAIL_SIDE_PX = 900
_MAX_SCORED_SIDE_PX = 3200


@dataclass(frozen=True)
class FusionExample:
    """One fusion result: data URIs by caption, and metric values if it had exactly two inputs."""

    name: str
    image_uris: dict[str, str]
    scores: tuple[float, ...]

    @classmethod
    def from_images(cls, name: str, inputs: dict[str, np.ndarray], fused: Fused) -> "FusionExample":
        """Encode and score `fused`. `inputs` maps a caption to an input image."""
        images = {
            **inputs,
            "Decision map: white selects the first input": fused.weight_map,
            "Fused": fused.image,
        }
        image_uris = {}
        for caption, image in images.items():
            jpeg = encode_thumbnail(_convert_to_uint8(image), _THUMBNAIL_SIDE_PX, quality=88)
            image_uris[caption] = encode_data_uri(jpeg, "jpeg")
        size = fused.image.shape[1::-1]
        if len(inputs) != 2 or min(size) < MIN_SIDE_PX or max(size) > _MAX_SCORED_SIDE_PX:
            return cls(name, image_uris, scores=())
        source_a, source_b = (resize_image(image, size) for image in inputs.values())
        return cls(name, image_uris, astuple(score_fusion(source_a, source_b, fused.image)))


def _convert_to_uint8(image: np.ndarray) -> np.ndarray:
    if image.dtype == np.uint8:
        return image
    return cv2.convertScaleAbs(image, alpha=255 / max(image.max(), 1))


def write_report(
    path: Path, subtitle: str, examples: list[FusionExample], counts: dict[str, int]
) -> None:
    """Write `counts`, the mean scores of `examples` and their images to the HTML file `path`."""
    statistics: dict[str, object] = dict(counts)
    if scores := [example.scores for example in examples if example.scores]:
        means = (f"{mean:.4f}" for mean in np.mean(scores, axis=0))
        statistics.update(zip(METRIC_NAMES, means, strict=True))
    write_page(
        path,
        "fusion.html",
        title=_TITLE,
        subtitle=subtitle,
        statistics=statistics,
        examples=examples,
    )


def is_generated_report(path: Path) -> bool:
    """Return True if `write_report` generated the file `path`."""
    with path.open("rb") as file:
        return f"<title>{_TITLE}".encode() in file.read(1000)
