import itertools
import struct
import zlib
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from siamese_ros.arrays import check_image, downscale_to_grey
from siamese_ros.errors import InputError
from siamese_ros.io.images.decoding import decode_file, decode_message

CHANNEL_ORDERS = {
    "mono": [0],
    "bgr": [0, 1, 2],
    "rgb": [2, 1, 0],
    "bgra": [0, 1, 2, 0],
    "rgba": [2, 1, 0, 0],
}
BGR_IMAGE = np.full((12, 16, 3), (40, 120, 200), np.uint8)


def make_raw_message(samples, encoding, padding=0, big_endian=False, **overrides):
    rows = samples.astype(samples.dtype.newbyteorder(">" if big_endian else "<"), order="C")
    rows = np.pad(
        rows.reshape(len(rows), -1).view(np.uint8), ((0, 0), (0, padding)), constant_values=77
    )
    fields = {
        "height": len(samples),
        "width": samples.shape[1],
        "step": rows.shape[1],
        "data": rows.tobytes(),
    }
    return SimpleNamespace(encoding=encoding, is_bigendian=big_endian, **(fields | overrides))


@given(
    st.sampled_from(list(CHANNEL_ORDERS)),
    st.sampled_from([8, 16]),
    st.tuples(st.integers(1, 9), st.integers(2, 9)),  # OpenCV 4.5 cannot convert a single pixel
    st.integers(0, 7),
    st.booleans(),
)
def test_decode_message_is_exact_with_any_padding_and_byte_order(
    colour_space, bits, shape, padding, big_endian
):
    bgr = np.random.default_rng(0).integers(0, 2**bits, (*shape, 3)).astype(f"uint{bits}")
    message = make_raw_message(
        bgr[..., CHANNEL_ORDERS[colour_space]], f"{colour_space}{bits}", padding, big_endian
    )
    grey = bgr[..., 0] if colour_space == "mono" else cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY)
    np.testing.assert_array_equal(decode_message(message), grey if colour_space == "mono" else bgr)
    np.testing.assert_array_equal(decode_message(message, grey=True), grey)


@pytest.mark.parametrize("encoding", ["8UC1", "8UC3", "8UC4", "16UC1", "16UC3"])
def test_decode_message_generic_encoding_is_grey_or_bgr(encoding):
    samples = np.arange(24 * int(encoding[-1]), dtype=f"uint{encoding[:-3]}").reshape(4, 6, -1)
    np.testing.assert_array_equal(
        decode_message(make_raw_message(samples, encoding)), samples[..., :3].squeeze()
    )


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_decode_message_bayer(pattern, bits):
    tile = np.array([BGR_IMAGE[0, 0, "bgr".index(channel)] for channel in pattern], f"uint{bits}")
    message = make_raw_message(
        np.tile(tile.reshape(2, 2), (6, 8)), f"bayer_{pattern}{bits}", padding=2
    )
    np.testing.assert_array_equal(decode_message(message), BGR_IMAGE)
    assert abs(decode_message(message, grey=True).mean() - 135) <= 1
    payload = cv2.imencode(".png", np.tile(tile.reshape(2, 2), (6, 8)))[1].tobytes()
    compressed_message = SimpleNamespace(
        format=f"{message.encoding}; png compressed ", data=payload
    )
    np.testing.assert_array_equal(decode_message(compressed_message), BGR_IMAGE)
    compressed_message.format += (
        f"mono{bits}"  # ROS 2's format string after conversion to greyscale
    )
    np.testing.assert_array_equal(
        decode_message(compressed_message), np.tile(tile.reshape(2, 2), (6, 8))
    )


def get_yuv_values():
    planes = cv2.cvtColor(BGR_IMAGE, cv2.COLOR_BGR2YUV_I420)
    return {"y": planes[0, 0], "u": planes[12, 0], "v": planes[-1, -1]}


@pytest.mark.parametrize(
    ("encoding", "order"),
    [("yuv422", "uyvy"), ("uyvy", "uyvy"), ("yuv422_yuy2", "yuyv"), ("yuyv", "yuyv")],
)
def test_decode_message_packed_yuv(encoding, order):
    samples = np.tile(np.array([get_yuv_values()[channel] for channel in order]), (12, 8)).reshape(
        12, 16, 2
    )
    message = make_raw_message(samples, encoding, padding=4)
    np.testing.assert_allclose(decode_message(message), BGR_IMAGE, atol=2)
    assert (decode_message(message, grey=True) == get_yuv_values()["y"]).all()


@pytest.mark.parametrize(("encoding", "order"), [("nv12", "uv"), ("nv21", "vu")])
@pytest.mark.parametrize(
    "layout", [{"height": 12}, {"height": 12, "padding": 8}, {"height": 12, "step": 24}, {}]
)
def test_decode_message_planar_yuv_with_any_chroma_layout(encoding, order, layout):
    chroma = np.tile(np.array([get_yuv_values()[channel] for channel in order]), (6, 8))
    message = make_raw_message(
        np.vstack([np.full((12, 16), get_yuv_values()["y"]), chroma]), encoding, **layout
    )
    np.testing.assert_allclose(decode_message(message), BGR_IMAGE, atol=2)
    assert decode_message(message, grey=True).shape == (12, 16)


def test_decode_message_nv24_matches_bgr():
    chroma = np.tile(np.array([get_yuv_values()["u"], get_yuv_values()["v"]]), (24, 8))
    message = make_raw_message(
        np.vstack([np.full((12, 16), get_yuv_values()["y"]), chroma]), "nv24", height=12
    )
    np.testing.assert_allclose(decode_message(message), BGR_IMAGE, atol=2)


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize("channels", [slice(None), 0])
def test_decode_message_jpeg_matches_decode_file(registered_pair, grey, channels):
    payload = cv2.imencode(".jpg", registered_pair.near[..., channels])[1].tobytes()
    message = SimpleNamespace(format="jpeg", data=payload)
    np.testing.assert_array_equal(decode_message(message, grey), decode_file(payload, grey))


@pytest.mark.parametrize("format_name", ["jpg", "jpeg", "png", "mono8; jpeg compressed ", ""])
def test_decode_message_detects_codec_from_payload(format_name):
    image_uint16 = BGR_IMAGE.astype(np.uint16) * 200
    message = SimpleNamespace(
        format=format_name, data=cv2.imencode(".png", image_uint16)[1].ravel()
    )
    np.testing.assert_array_equal(decode_message(message), image_uint16)


@given(
    st.sampled_from(["mono8", "mono16", "rgb8", "bayer_rggb8", "yuyv", "nv12", "nv24"])
    | st.sampled_from(["32FC1", "8UC2", "8UC0", "h264", ""]),
    *[st.integers(0, 12)] * 3,
    st.integers(-1, 1),
    st.sampled_from([1, 1.5, 3]),
    st.booleans(),
)
def test_decode_message_arbitrary_header_returns_image_or_raises(
    encoding, width, height, step, extra_bytes, height_factor, grey
):
    data = bytes(max(int(height * step * height_factor) + extra_bytes, 0))
    message = SimpleNamespace(
        encoding=encoding, width=width, height=height, step=step, is_bigendian=0, data=data
    )
    try:
        image = decode_message(message, grey)
    except InputError as error:
        assert str(error)
    else:
        check_image(image)
        assert image.shape[1] == width


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.5, 0.9])
def test_decode_file_rejects_truncated_file(registered_pair, suffix, fraction):
    payload = cv2.imencode(suffix, registered_pair.near)[1].tobytes()
    with pytest.raises(InputError):
        decode_file(payload[: int(fraction * len(payload))])


def make_png_with_declared_size(side_px):
    png = bytearray(cv2.imencode(".png", BGR_IMAGE)[1])
    png[16:24] = struct.pack(">II", side_px, side_px)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    return bytes(png)


@pytest.mark.parametrize("side_px", [9000, 100_000])
def test_decode_file_rejects_oversized_declared_size(side_px):
    with pytest.raises(InputError, match="pixels"):
        decode_file(make_png_with_declared_size(side_px))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".ppm", ".tif", ".webp"])
@pytest.mark.filterwarnings("ignore")
def test_decode_message_corrupt_header_byte_returns_image_or_raises(suffix):
    payload, rejected_count = cv2.imencode(suffix, BGR_IMAGE)[1].tobytes(), 0
    for offset, value in itertools.product(range(min(len(payload), 200)), (0, 5, 255)):
        corrupt_payload = payload[:offset] + bytes([value]) + payload[offset + 1 :]
        try:
            check_image(decode_message(SimpleNamespace(format="", data=corrupt_payload)))
        except InputError:
            rejected_count += 1
    assert rejected_count > 10


@pytest.mark.parametrize(("gain", "offset"), [(257, 0), (16, 0), (4, 0), (3, 7000)])
def test_small_grey_stretches_uint16_to_full_range(registered_pair, gain, offset):
    grey = downscale_to_grey(registered_pair.sharp, 640)
    converted = downscale_to_grey(grey.astype(np.uint16) * gain + offset, 640)
    assert np.corrcoef(converted.ravel(), grey.ravel())[0, 1] > 0.999
    assert np.ptp(converted) == 255
