from dataclasses import replace

import cv2
import numpy as np
import PIL.Image
import PIL.ImageCms
import PIL.ImageOps
import pytest

from siamese_ros.errors import InputError
from siamese_ros.io.images.photos import Photo, read_photo
from siamese_ros.io.images.writing import encode_photo, is_generated_photo

PROFILE = PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("sRGB")).tobytes()
MAKE_TAG, ORIENTATION_TAG, EXIF_IFD_TAG, ISO_TAG = 271, 274, 34665, 34855
PIXELS = np.random.default_rng(0).integers(1, 256, (24, 40, 4), np.uint8)


def write_photo(photo, path):
    path.write_bytes(encode_photo(photo, path))
    return path


def write_pillow_photo(path, channels=4, orientation=1):
    tags = PIL.Image.Exif()
    tags.update({MAKE_TAG: "Maker", ORIENTATION_TAG: orientation, EXIF_IFD_TAG: {ISO_TAG: 800}})
    image = PIL.Image.fromarray(PIXELS[..., :channels])
    image.save(path, exif=tags.tobytes(), icc_profile=PROFILE, lossless=True)
    return path


@pytest.mark.parametrize("output_suffix", ["png", "tif", "webp", "jpg"])
@pytest.mark.parametrize("input_suffix", ["png", "webp"])
def test_encode_photo_preserves_profile_tags_and_alpha(input_suffix, output_suffix, tmp_path):
    input_path = write_pillow_photo(tmp_path / f"in.{input_suffix}")
    path = write_photo(read_photo(input_path), tmp_path / f"out.{output_suffix}")
    with PIL.Image.open(path) as file:
        assert file.info["icc_profile"] == PROFILE
        assert (file.getexif()[MAKE_TAG], file.getexif().get_ifd(EXIF_IFD_TAG)[ISO_TAG]) == (
            "Maker",
            800,
        )
        if output_suffix != "jpg":
            np.testing.assert_array_equal(np.array(file), PIXELS)
    assert is_generated_photo(path) and not is_generated_photo(input_path)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_read_photo_applies_exif_orientation(suffix, orientation, tmp_path):
    input_path = write_pillow_photo(
        tmp_path / f"in.{suffix}", 4 if suffix == "png" else 3, orientation
    )
    path = write_photo(read_photo(input_path), tmp_path / "out.png")
    actual, expected = (
        np.array(PIL.ImageOps.exif_transpose(PIL.Image.open(file_path)))
        for file_path in (path, input_path)
    )
    assert np.abs(actual - expected.astype(int)).mean() < 1


@pytest.mark.parametrize(
    ("dtype", "suffix"), [("u1", "tif"), ("u2", "tif"), ("u2", "png"), ("f4", "tif")]
)
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_encode_photo_round_trips_all_bit_depths(dtype, suffix, channels, tmp_path):
    pixels = PIXELS.astype(dtype) * np.array({"u1": 1, "u2": 250, "f4": 0.37}[dtype], dtype)
    photo = Photo(
        pixels[..., :3], profile=PROFILE, exif={MAKE_TAG: "Maker", EXIF_IFD_TAG: {ISO_TAG: 800}}
    )
    if channels == 1:
        photo = replace(photo, image=pixels[..., 0], profile=b"")
    elif channels == 4:
        photo = replace(photo, alpha=pixels[..., 3])
    actual = read_photo(write_photo(photo, tmp_path / f"out.{suffix}"))
    np.testing.assert_array_equal(actual.image, photo.image)
    np.testing.assert_array_equal(actual.alpha, photo.alpha)
    assert (actual.profile, actual.exif[EXIF_IFD_TAG]) == (photo.profile, {ISO_TAG: 800})


@pytest.mark.parametrize("suffix", ["tif", "png", "jpg"])
@pytest.mark.parametrize("byte_count", [6, 400])
def test_read_photo_truncated_file_reports_path(suffix, byte_count, tmp_path):
    path = tmp_path / f"truncated.{suffix}"
    path.write_bytes(cv2.imencode(path.suffix, PIXELS[..., :3])[1][:byte_count].tobytes())
    with pytest.raises(InputError, match=path.name):
        read_photo(path)


def test_encode_photo_rejects_floats_for_png(tmp_path):
    with pytest.raises(InputError, match=r"cannot hold floats; use \.tif"):
        encode_photo(Photo(np.zeros((4, 4), np.float32)), tmp_path / "out.png")
