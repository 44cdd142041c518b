"""Rendering of self-contained HTML pages."""

import base64
import io
from pathlib import Path
from typing import Any

import cv2
import jinja2
import numpy as np


def encode_data_uri(payload: bytes, image_format: str) -> str:
    """Return the encoded image `payload` as a data URI of type image/`image_format`."""
    return f"data:image/{image_format};base64,{base64.b64encode(payload).decode()}"


def encode_thumbnail(image: np.ndarray, max_side_px: int, quality: int) -> bytes:
    """Encode the 8-bit `image` as a JPEG whose sides are at most `max_side_px`."""
    scale = min(max_side_px / max(image.shape[:2]), 1)
    size = [max(round(side * scale), 1) for side in image.shape[1::-1]]
    thumbnail = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    return cv2.imencode(".jpg", thumbnail, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def encode_figure_uri(figure: Any) -> str:
    """Return the Matplotlib `figure` as a PNG data URI."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, pil_kwargs={"compress_level": 3})
    return encode_data_uri(buffer.getvalue(), "png")


def write_page(path: Path, template_name: str, **context: Any) -> None:
    """Render the template `template_name` to `path`. All text in `context` is HTML-escaped."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    html = environment.get_template(template_name).render(context)
    path.write_text(html, "utf-8", errors="replace")
