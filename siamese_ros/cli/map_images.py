"""Export of a map's images to directories that the `loops` command reads."""

import csv
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

from siamese_ros.errors import InputError
from siamese_ros.geometry.camera import Camera
from siamese_ros.io.calibration.camera_info import CAMERA_INFO_FILE_NAME, write_camera_info
from siamese_ros.mapping import records
from siamese_ros.matching import Keyframe


def write_images(keyframe_rows: Iterable[tuple], root: Path) -> dict[str, int]:
    """Write the images of `keyframe_rows`, and return their counts by subdirectory of `root`.

    Files are named by keyframe id. There is one directory per calibration, and the most common
    calibration uses `root` itself.
    """
    groups: dict[Camera | None, list[Keyframe]] = defaultdict(list)
    staging_directories: dict[Camera | None, Path] = {}
    for row in keyframe_rows:
        keyframe = records.decode_keyframe(row)
        groups[keyframe.camera].append(keyframe)
        directory = staging_directories.setdefault(
            keyframe.camera, root / str(len(staging_directories))
        )
        for path, content in (
            (directory / f"images/{keyframe.id:06d}.jpg", records.get_jpeg(row)),
            (directory / f"depth/{keyframe.id:06d}.png", records.get_depth_png(row)),
        ):
            if content:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
    if not groups:
        raise InputError("the map contains no keyframes")

    image_counts = {}
    for index, camera in enumerate(sorted(groups, key=lambda camera: -len(groups[camera]))):
        name = f"calibration-{index + 1}" if index else ""
        (root / name).mkdir(exist_ok=True)
        for subdirectory in list(staging_directories[camera].iterdir()):
            subdirectory.rename(root / name / subdirectory.name)
        staging_directories[camera].rmdir()
        _write_metadata(groups[camera], camera, root / name)
        image_counts[name] = len(groups[camera])
    return image_counts


def _write_metadata(keyframes: list[Keyframe], camera: Camera | None, directory: Path) -> None:
    stamps_s = (Decimal(keyframe.stamp_ns).scaleb(-9) for keyframe in keyframes)
    (directory / "times.txt").write_text("".join(f"{stamp_s:f}\n" for stamp_s in stamps_s))
    if camera:
        write_camera_info(directory / CAMERA_INFO_FILE_NAME, camera)
    with (directory / "keyframes.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(("id", "run", "frame", "stamp_ns", "place", "frame_id"))
        for keyframe in keyframes:
            # The apostrophe prevents a spreadsheet from evaluating the frame id as a formula.
            prefix = "'" if keyframe.frame_id.lstrip().startswith(tuple("=+-@")) else ""
            values = keyframe.id, keyframe.run, keyframe.frame, keyframe.stamp_ns, keyframe.place
            writer.writerow((*values, prefix + keyframe.frame_id))
