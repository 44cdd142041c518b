"""Encoding of image and video files."""

import io
import itertools
import logging
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
from PIL.PngImagePlugin import putchunk
from PIL.TiffTags import TAGS_V2

from siamese_ros.concurrency import parallel_map
from siamese_ros.errors import InputError
from siamese_ros.io.images.photos import ICC_TAG, SOFTWARE_TAG, Photo, read_photo

log = logging.getLogger(__name__)

VIDEO_CODECS = {".avi": "MJPG", ".mkv": "FFV1", ".mp4": "mp4v"}

_SOFTWARE_NAME = "siamese_ros"
_TIFF_SUFFIXES, _JPEG_SUFFIXES = (".tif", ".tiff"), (".jpg", ".jpeg")
# Maps a dtype to its name in error messages and the suffixes of the formats that support it.
_HIGH_BIT_DEPTH_FORMATS = {
    "uint16": ("16 bits", (".png", *_TIFF_SUFFIXES)),
    "float32": ("floats", _TIFF_SUFFIXES),
}
_EXIF_PREFIX = b"Exif\0\0"
_PNG_HEADER_BYTES = 33


def check_writable(path: Path) -> None:
    """Raise `InputError` unless the suffix of `path` denotes a writable image format."""
    if not cv2.haveImageWriter(f"image{path.suffix}"):
        raise InputError(f"cannot write {path}: expected a suffix such as .png, .jpg or .tif")


def is_generated_photo(path: Path) -> bool:
    """Return whether `path` has the EXIF Software tag that `encode_photo` writes if it can."""
    with suppress(InputError):
        return read_photo(path).exif.get(SOFTWARE_TAG) == _SOFTWARE_NAME
    return False


def encode_image(image: np.ndarray, path: Path) -> bytes:
    """Encode `image` in the file format that the suffix of `path` denotes."""
    _check_bit_depth(image, path)
    success, payload = cv2.imencode(path.suffix, image)
    if not success:
        raise InputError(f"{path} cannot hold an image of shape {image.shape}")
    return payload.tobytes()


def encode_photo(photo: Photo, path: Path) -> bytes:
    """Encode like `encode_image`, with alpha and metadata. Warn if the format cannot store them."""
    _check_bit_depth(photo.image, path)
    suffix, image = path.suffix.lower(), photo.image
    if suffix not in (".png", ".webp", *_TIFF_SUFFIXES, *_JPEG_SUFFIXES):
        if photo.alpha is not None or photo.profile or photo.exif:
            log.warning("%s cannot hold alpha, a colour profile or EXIF; .png can", path)
        return encode_image(image, path)
    if suffix in _JPEG_SUFFIXES and photo.alpha is not None:
        log.warning("%s cannot hold alpha; .png can", path)
        photo = replace(photo, alpha=None)
    pixels = image if photo.alpha is None else np.dstack([image, photo.alpha])
    # A profile for a different colour space, such as CMYK, does not apply to the decoded pixels.
    colour_space = b"RGB " if image.ndim == 3 else b"GRAY"
    profile = photo.profile if photo.profile[16:20] == colour_space else b""
    tags = PIL.Image.Exif()
    tags.update(photo.exif | {SOFTWARE_TAG: _SOFTWARE_NAME})
    if suffix == ".png":
        return _insert_png_metadata(encode_image(pixels, path), profile, tags)
    rgb = pixels if pixels.ndim == 2 else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    if suffix in _TIFF_SUFFIXES:
        return _encode_tiff(np.atleast_3d(rgb), profile, tags)
    file = io.BytesIO()
    options: dict = (
        {"format": "JPEG", "quality": 95}
        if suffix in _JPEG_SUFFIXES
        else {"format": "WEBP", "lossless": True}
    )
    try:
        PIL.Image.fromarray(rgb).save(file, icc_profile=profile, exif=tags.tobytes(), **options)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot hold this image: {error}") from error
    return file.getvalue()


def _check_bit_depth(image: np.ndarray, path: Path) -> None:
    check_writable(path)
    sample_type, suffixes = _HIGH_BIT_DEPTH_FORMATS.get(image.dtype.name, ("", ()))
    if sample_type and path.suffix.lower() not in suffixes:
        raise InputError(f"{path} cannot hold {sample_type}; use {' or '.join(suffixes)}")


def _insert_png_metadata(png: bytes, profile: bytes, tags: PIL.Image.Exif) -> bytes:
    """Insert iCCP and eXIf chunks. Pillow cannot write 16-bit colour, nor OpenCV 4 a profile."""
    chunks = io.BytesIO()
    if profile:
        putchunk(chunks, b"iCCP", b"ICC profile\0\0" + zlib.compress(profile))
    putchunk(chunks, b"eXIf", tags.tobytes().removeprefix(_EXIF_PREFIX))
    return png[:_PNG_HEADER_BYTES] + chunks.getvalue() + png[_PNG_HEADER_BYTES:]


def _encode_tiff(pixels: np.ndarray, profile: bytes, tags: PIL.Image.Exif) -> bytes:
    """Encode a TIFF by appending one strip to an EXIF block, which is a TIFF without pixels."""
    height, width, channels = pixels.shape
    strip = zlib.compress(pixels.astype(pixels.dtype.newbyteorder("<")).tobytes(), 1)
    layout = {
        "ImageWidth": width,
        "ImageLength": height,
        "BitsPerSample": (8 * pixels.itemsize,) * channels,
        "Compression": 8,  # deflate
        "PhotometricInterpretation": 1 if channels == 1 else 2,  # greyscale or RGB
        "StripOffsets": 0,  # Pillow treats this as relative to the end of the tags
        "SamplesPerPixel": channels,
        "RowsPerStrip": height,
        "StripByteCounts": len(strip),
        "SampleFormat": (3 if pixels.dtype.kind == "f" else 1,) * channels,
    }
    if channels == 4:
        layout["ExtraSamples"] = 2  # alpha is not premultiplied
    tags.update({tag: layout[info.name] for tag, info in TAGS_V2.items() if info.name in layout})
    if profile:
        tags[ICC_TAG] = profile
    tags.endian = "<"
    return tags.tobytes().removeprefix(_EXIF_PREFIX) + strip


def write_video(path: Path, images: Iterable[np.ndarray], rate_hz: float) -> None:
    """Write uint8 `images` of equal shape, encoding one while the next is being produced."""
    images = iter(images)
    if (first_image := next(images, None)) is None:
        return
    shape, codec = first_image.shape, cv2.VideoWriter_fourcc(*VIDEO_CODECS[path.suffix.lower()])
    writer = cv2.VideoWriter(str(path.resolve()), codec, rate_hz, shape[1::-1], len(shape) == 3)

    def write_frame(image: np.ndarray) -> None:
        if image.dtype != np.uint8 or image.shape != shape or not writer.isOpened():
            raise InputError(
                f"cannot write a {image.dtype} frame of shape {image.shape}: a video holds only "
                f"8-bit frames of one shape, here {shape}; write to a directory instead"
            )
        writer.write(image)

    for _ in parallel_map(write_frame, itertools.chain([first_image], images), max_threads=1):
        pass
    writer.release()
