"""Stereo calibrations in the formats of ROS."""

from dataclasses import replace

import cv2
import numpy as np

from siamese_ros.simulation.rigs import CAMERA, Rig
from test import bags


def make_stereo_infos(calibration):
    """Return the `CameraInfo` of both cameras, computed as `camera_calibration` does."""
    cameras = calibration.near, calibration.far
    intrinsics = [(camera.matrix, np.array(camera.distortion or [0.0] * 5)) for camera in cameras]
    pose = cv2.Rodrigues(np.array(calibration.rotation))[0], np.array([calibration.translation]).T
    result = cv2.stereoRectify(*intrinsics[0], *intrinsics[1], (CAMERA.width, CAMERA.height), *pose)
    return [
        replace(bags.make_camera_info(camera, 0), d=d, r=r.ravel(), p=p.ravel())
        for camera, (_, d), r, p in zip(cameras, intrinsics, result[:2], result[2:4], strict=True)
    ]


def make_anamorphic_rig():
    """Return an image pair with non-square far pixels, and the calibration needed to align it."""
    rig = Rig(20, baseline_m=0.09)
    pair = rig.render_frame()
    stretched = cv2.resize(pair.far, (640, 900), interpolation=cv2.INTER_CUBIC)
    far = replace(CAMERA.scale_intrinsics(640, 900), height=1300)
    near = replace(CAMERA, distortion=(1e-3, 0, 0, 0, 0))
    pair = replace(pair, far=np.pad(stretched, ((0, 400), (0, 0), (0, 0))))
    return pair, replace(rig.calibration, near=near, far=far)


def save_as_yaml(info, path):
    matrices = {
        "camera_matrix": info.k,
        "distortion_coefficients": info.d,
        "rectification_matrix": info.r,
        "projection_matrix": info.p,
    }
    text = f"image_width: {info.width}\nimage_height: {info.height}\ndistortion_model: plumb_bob\n"
    text += "".join(f"{key}:\n  data: {matrix.tolist()}\n" for key, matrix in matrices.items())
    path.write_text(text)
    return path
