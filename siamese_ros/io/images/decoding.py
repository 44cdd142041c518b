"""Decoding of image messages and files to 8- or 16-bit greyscale or BGR arrays.

Messages may come from `rclpy` or `rosbags`. If `grey` is set, colour decoding is skipped.
"""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL.Image
import simplejpeg
from rosbags.image.image import CONVERSIONS, Format, ImageFormatError, to_cvtype

from siamese_ros.arrays import check_image, check_size, convert_to_grey
from siamese_ros.errors import InputError
from siamese_ros.io.video.decoder import DecodedFrame

_JPEG_MAGIC = b"\xff\xd8"
_PLANAR_HEIGHT_FACTORS = {"nv12": 1.5, "nv21": 1.5, "nv24": 3}  # buffer rows per image row
_GENERIC_FORMATS = {1: Format.GRAY, 3: Format.BGR, 4: Format.BGRA}
_BAYER_ENCODINGS = {
    f"bayer_{pattern}{bits}" for pattern in ("rggb", "bggr", "gbrg", "grbg") for bits in (8, 16)
}
# Limited-range BT.601, which OpenCV uses for all the other YUV layouts.
_BGR_FROM_YUV = np.array([[1.164, 2.018, 0], [1.164, -0.391, -0.813], [1.164, 0, 1.596]])
_BGR_FROM_YUV = np.column_stack([_BGR_FROM_YUV, _BGR_FROM_YUV @ (-16, -128, -128)])


def decode_message(message: Any, grey: bool = False) -> np.ndarray:
    """Decode an `Image`, a video's `DecodedFrame` or a `CompressedImage`.

    The codec of a `CompressedImage` is detected from its payload, not its `format` field.
    """
    if isinstance(message, DecodedFrame):
        return message.to_array(grey)
    if not hasattr(message, "format"):
        return _decode_raw(message, grey)
    if "compressedDepth" in message.format:
        raise InputError(f"format {message.format!r} is a depth image; expected a camera image")
    payload = memoryview(message.data).tobytes()
    encoding, _, compressed_format = message.format.partition(";")
    # A "mono" payload has already been demosaiced by ROS 2.
    is_bayer = encoding in _BAYER_ENCODINGS and "mono" not in compressed_format
    decode = _decode_jpeg_frame if payload.startswith(_JPEG_MAGIC) else decode_file
    image = decode(payload, grey and not is_bayer)
    check_image(image)
    if is_bayer and image.ndim == 2:
        return _convert_colour(image, encoding, grey)
    return convert_to_grey(image) if grey else image


def _decode_jpeg_frame(payload: bytes, grey: bool) -> np.ndarray:
    """Decode strictly. For a corrupt frame, OpenCV returns invalid pixels and prints a warning."""
    try:
        height, width, input_space, _ = simplejpeg.decode_jpeg_header(payload, strict=False)
        check_size(width, height)
        output_space = "GRAY" if grey or input_space == "Gray" else "BGR"
        try:
            image = simplejpeg.decode_jpeg(payload, output_space)
        except ValueError as error:
            if "extraneous bytes" not in str(error):  # many webcams pad their frames
                raise
            image = simplejpeg.decode_jpeg(payload, output_space, strict=False)
    except ValueError as error:
        raise InputError(f"cannot decode the JPEG: {error}") from error
    except KeyError as error:
        raise InputError("the JPEG has an unknown colour space or chroma subsampling") from error
    return image[..., 0] if output_space == "GRAY" else image


def read_image(path: Path, grey: bool = False) -> np.ndarray:
    """Read and decode the image file at `path`."""
    try:
        return decode_file(path.read_bytes(), grey)
    except (OSError, InputError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from error


def decode_file(payload: bytes, grey: bool = False) -> np.ndarray:
    """Decode `payload`, the contents of an image file such as a JPEG or PNG."""
    try:
        # A small file can declare a huge image, and OpenCV cannot read only the header.
        size = PIL.Image.open(io.BytesIO(payload)).size
    except PIL.Image.DecompressionBombError as error:
        raise InputError(f"the image is too large: {error}") from error
    except Exception as error:  # the exception type depends on the format plug-in
        raise InputError(f"the {len(payload)} bytes are not an image of a known format") from error
    check_size(*size)
    flags = cv2.IMREAD_ANYDEPTH | (cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_ANYCOLOR)
    image = None
    with suppress(cv2.error):
        image = cv2.imdecode(np.frombuffer(payload, np.uint8), flags)
    # OpenCV 4 silently pads a JPEG whose last scan has no end-of-image marker.
    end_offset, scan_offset = payload.rfind(b"\xff\xd9"), payload.rfind(b"\xff\xda", 0, 1 << 17)
    if image is None or (payload.startswith(_JPEG_MAGIC) and end_offset < scan_offset):
        raise InputError("the image data is corrupt or truncated")
    return image


def unpack_pixels(message: Any) -> np.ndarray:
    """Return an `Image`'s raw samples (H, W, channels) in native byte order, without padding."""
    try:
        _, _, dtype, channels = to_cvtype(message.encoding)
    except ImageFormatError as error:
        raise InputError(f"encoding {message.encoding!r} is not supported") from error
    wire_dtype = np.dtype(dtype).newbyteorder(">" if message.is_bigendian else "<")
    sample_bytes = wire_dtype.itemsize
    row_bytes = message.width * channels * sample_bytes
    rows = _unpack_rows(message, message.height, message.step, row_bytes)
    shape = len(rows), message.width, channels
    strides = message.step, channels * sample_bytes, sample_bytes
    samples = np.ndarray(shape, wire_dtype, message.data, strides=strides)
    # OpenCV rejects the strides of unaligned rows, and of a single row or column.
    needs_copy = message.step % sample_bytes != 0 or 1 in shape[:2]
    return samples.astype(dtype, order="C" if needs_copy else "K", copy=bool(needs_copy))


def _unpack_rows(message: Any, row_count: int, step: int, row_bytes: int) -> np.ndarray:
    check_size(message.width, message.height)
    data = np.frombuffer(message.data, np.uint8)
    if step < row_bytes or len(data) != row_count * step:
        raise InputError(
            f"a {message.width}x{message.height} {message.encoding} image needs a step of at least "
            f"{row_bytes} and {row_count} x step bytes; "
            f"found step {message.step} and {len(data)} bytes"
        )
    return data.reshape(row_count, step)[:, :row_bytes]


def _decode_raw(message: Any, grey: bool) -> np.ndarray:
    if message.encoding in _PLANAR_HEIGHT_FACTORS:
        return _decode_planar(message, grey)
    return _convert_colour(unpack_pixels(message), message.encoding, grey)


def _decode_planar(message: Any, grey: bool) -> np.ndarray:
    """Decode planar YUV. Drivers include the chroma planes in `height`, in `step` or in neither."""
    height_factor = _PLANAR_HEIGHT_FACTORS[message.encoding]
    width, height, step = message.width, message.height, message.step
    if len(message.data) == height * step:
        if step == width * height_factor:
            step = width
        elif height % 3 == 0:
            height = int(height / height_factor)
    planes = _unpack_rows(message, int(height * height_factor), step, max(step, width))
    luma = planes[:height, :width]
    if grey:
        return luma
    if message.encoding == "nv24":
        chroma = planes[height:].reshape(height, step, 2)[:, :width]
        return cv2.transform(np.dstack([luma, chroma]), _BGR_FROM_YUV)
    return _convert_colour(planes[:, :width], message.encoding, grey)


def _convert_colour(pixels: np.ndarray, encoding: str, grey: bool) -> np.ndarray:
    source_format = to_cvtype(encoding)[1]
    if source_format == Format.GENERIC:
        source_format = _GENERIC_FORMATS.get(pixels.shape[2], source_format)
    if source_format == Format.GENERIC or pixels.dtype not in (np.uint8, np.uint16):
        raise InputError(
            f"encoding {encoding!r} is not a camera image of 8 or 16 bits; is this a depth topic?"
        )
    if source_format == Format.GRAY:
        return pixels[..., 0]
    conversion_code = CONVERSIONS[source_format, Format.GRAY if grey else Format.BGR]
    try:
        return pixels if conversion_code is None else cv2.cvtColor(pixels, conversion_code)
    except cv2.error as error:
        size = f"{pixels.shape[1]}x{len(pixels)}"
        raise InputError(f"the size {size} is invalid for encoding {encoding!r}") from error
