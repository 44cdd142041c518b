"""Reading and writing of `CameraInfo` in the YAML format of ROS's `camera_calibration`."""

import logging
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from siamese_ros.errors import InputError
from siamese_ros.geometry.camera import Camera
from siamese_ros.io.tables import read_yaml

log = logging.getLogger(__name__)

CAMERA_INFO_FILE_NAME = "camera_info.yaml"


def find_camera_info(directory: Path) -> Path | None:
    """Return `camera_info.yaml` in `directory`, or its only calibration file, e.g. `ost.yaml`."""
    if (directory / CAMERA_INFO_FILE_NAME).exists():
        return directory / CAMERA_INFO_FILE_NAME
    candidates = [
        path
        for path in directory.glob("[!.]*.y*ml")
        if path.is_file() and re.search(b"(?m)^camera_matrix:\\s*$", path.read_bytes())
    ]
    if len(candidates) > 1:
        names = " and ".join(sorted(path.name for path in candidates))
        log.warning("ignoring %s in %s; rename one to %s", names, directory, CAMERA_INFO_FILE_NAME)
    return candidates[0] if len(candidates) == 1 else None


def read_camera_info(path: Path) -> Any:
    """Read `path` into an object with the fields of a `CameraInfo` message."""
    document = read_yaml(path, "camera_calibration's YAML")
    if not isinstance(document, dict):
        raise InputError(f"{path} is not camera_calibration's YAML: expected a mapping")

    def parse_optional_matrix(key: str, *shape: int) -> np.ndarray:
        data = document.get(key, {"data": np.zeros(np.clip(shape, 0, None))})["data"]
        return np.array(data, float).reshape(shape).ravel()

    try:
        return SimpleNamespace(
            width=int(document["image_width"]),
            height=int(document["image_height"]),
            k=np.array(document["camera_matrix"]["data"], float).reshape(9),
            d=parse_optional_matrix("distortion_coefficients", -1),
            r=parse_optional_matrix("rectification_matrix", 3, 3),
            p=parse_optional_matrix("projection_matrix", 3, 4),
            distortion_model=str(document.get("distortion_model", "plumb_bob")),
            binning_x=0,
            binning_y=0,
            roi=SimpleNamespace(x_offset=0, y_offset=0, width=0, height=0),
        )
    except KeyError as error:
        raise InputError(f"{path} has no {error}; expected camera_calibration's YAML") from error
    except (TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is not camera_calibration's YAML: {reason}") from error


def write_camera_info(path: Path, camera: Camera) -> None:
    """Write the monocular calibration `camera` to `path`."""
    matrices = {
        "camera_matrix": camera.matrix,
        "distortion_coefficients": np.array([camera.distortion or [0.0] * 5]),
        "rectification_matrix": np.eye(3),
        "projection_matrix": camera.matrix @ np.eye(3, 4),
    }
    document = {
        "image_width": camera.width,
        "image_height": camera.height,
        "distortion_model": camera.distortion_model,
        **{
            key: {"rows": len(matrix), "cols": matrix.shape[1], "data": matrix.ravel().tolist()}
            for key, matrix in matrices.items()
        },
    }
    YAML(typ="safe").dump(document, path)
