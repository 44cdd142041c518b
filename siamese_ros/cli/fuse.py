"""`siamese-ros fuse`."""

import itertools
import json
import logging
from contextlib import ExitStack
from dataclasses import asdict, replace
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from siamese_ros.cli.options import with_settings
from siamese_ros.cli.running import with_progress
from siamese_ros.concurrency import map_ahead
from siamese_ros.errors import InputError
from siamese_ros.evaluation.fusion_replay import StreamFusion
from siamese_ros.evaluation.reports.fusion import Example, is_our_report, write_report
from siamese_ros.files import replacing
from siamese_ros.fusion import Fused, Fuser, FuserSettings, RigCalibration
from siamese_ros.fusion.synchroniser import PairingSettings
from siamese_ros.geometry.camera import Camera
from siamese_ros.io.bags.files import bag_parts
from siamese_ros.io.calibration.camera_info import FILE_NAME, read_camera_info, write_camera_info
from siamese_ros.io.datasets.file_names import IMAGE_SUFFIXES, list_images
from siamese_ros.io.frames import Frame, Source
from siamese_ros.io.images.photos import Still, read_still
from siamese_ros.io.images.writing import (
    VIDEO_CODECS,
    check_writable,
    encode_image,
    encode_still,
    is_our_still,
    write_video,
)
from siamese_ros.io.messages import is_rectified
from siamese_ros.io.recorded_depth import NO_DEPTH
from siamese_ros.io.sources import open_source

log = logging.getLogger(__name__)


@with_settings
def fuse(
    inputs: Annotated[
        list[Path],
        typer.Argument(help="Two or more images, a folder of them, two recordings, or one bag."),
    ],
    out: Annotated[Path, typer.Option(help="An image. For recordings: a video, or a new folder.")],
    near: Annotated[
        str, typer.Option(help="In a bag, the topic whose frame the result takes.")
    ] = "",
    far: Annotated[str, typer.Option(help="In a bag, the other camera's topic.")] = "",
    near_info: Annotated[
        Path | None, typer.Option(help="Near's calibration, as camera_calibration's YAML.")
    ] = None,
    far_info: Annotated[
        Path | None, typer.Option(help="Far's. A bag's own camera_info is used without these.")
    ] = None,
    decision: Annotated[
        Path | None, typer.Option(help="Save the decision map of still images here.")
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML report here.")] = None,
    *,
    fuser: FuserSettings,
    pairing: PairingSettings,
) -> None:
    """Merge images focused at different depths into one that is sharp throughout."""
    outputs = [path.resolve() for path in (out, decision, report) if path]
    if len(set(outputs) - {path.resolve() for path in inputs}) < len(outputs):
        raise InputError("each output needs a name of its own, which is not an input's")
    if report and report.is_file() and not is_our_report(report):
        raise InputError(f"{report} is not an earlier report of ours; choose another name")
    if bool(near_info) != bool(far_info):
        raise InputError("a rig's calibration needs both --near-info and --far-info")
    infos = [read_camera_info(path) for path in (near_info, far_info) if path]
    if len(inputs) == 1 and inputs[0].is_dir() and not bag_parts(inputs[0]):
        inputs = _stack_in(inputs[0], outputs)
    if all(path.suffix.lower() in IMAGE_SUFFIXES for path in inputs):
        calibration = RigCalibration.from_infos(*infos) if infos else None
        _fuse_stills(inputs, out, decision, report, fuser, calibration)
        return
    if len(inputs) > 2 or decision:
        raise InputError("recordings are fused two at a time, and without --decision")
    if len(inputs) == 1 and not (near and far):
        open_source(inputs[0])  # names the topics, or whatever else is wrong
        raise InputError(f"fusing {inputs[0]} needs two topics: give --near and --far")
    sources = open_source(inputs[0], near, NO_DEPTH), open_source(inputs[-1], far, NO_DEPTH)
    rectified = is_rectified(near), is_rectified(far)
    given = RigCalibration.from_infos(infos[0], infos[1], rectified) if infos else None
    calibration = given or _recorded_calibration(sources, rectified)
    stream = StreamFusion(sources, Fuser(**asdict(fuser)), pairing, calibration, bool(report))
    with ExitStack() as files:
        _write_stream(stream, len(sources[0]), given.near if given else None, out, files)
        if report:
            subject = ", ".join([*(path.name for path in inputs), *filter(None, (near, far))])
            page = files.enter_context(replacing(report))
            write_report(page, subject, stream.examples, stream.counts)
    counts = {name.lower().replace(" ", "_"): count for name, count in stream.counts.items()}
    print(json.dumps(counts, indent=2))


def _stack_in(folder: Path, outputs: list[Path]) -> list[Path]:
    """The folder's images, without the earlier results that are to be replaced."""
    paths = list_images(folder)
    for path in paths:
        if path.resolve() in outputs and not is_our_still(path):
            raise InputError(f"{path} is one of the images to fuse; choose another name")
    return [path for path in paths if path.resolve() not in outputs]


def _recorded_calibration(
    sources: tuple[Source, Source], rectified: tuple[bool, bool]
) -> RigCalibration | None:
    near, far = (source.info for source in sources)
    try:
        return RigCalibration.from_infos(near, far, rectified) if near and far else None
    except InputError as error:
        log.warning("ignoring camera_info: %s", error)
        return None


def _fuse_stills(
    paths: list[Path],
    out: Path,
    decision: Path | None,
    report: Path | None,
    settings: FuserSettings,
    calibration: RigCalibration | None,
) -> None:
    if len(paths) < 2:
        raise InputError(f"fusing needs at least two images, but found {len(paths)}")
    if calibration and len(paths) > 2:
        raise InputError(f"a calibration is for two images, but there are {len(paths)}")
    for path in filter(None, (out, decision)):
        check_writable(path)
    coming = map_ahead(read_still, paths, threads=2)  # no more, since photos are large
    first = next(coming)
    images = itertools.chain([first.image], (still.image for still in coming))
    fused = Fuser(**asdict(settings)).fuse_stack(images, calibration)
    if not fused.aligned:
        log.warning(
            "an image could not be aligned with %s and was left out; is it of the same scene?",
            paths[0],
        )
    with ExitStack() as files:
        stills = {out: replace(first, image=fused.image), decision: Still(fused.share)}
        for target, still in stills.items():
            if target:
                files.enter_context(replacing(target)).write_bytes(encode_still(still, target))
        if report:
            shown = {
                f"{n + 1}: {path.name}": read_still(path).image for n, path in enumerate(paths[:12])
            }
            example = Example.of(out.name, shown, fused)
            subject = ", ".join(path.name for path in paths)
            page = files.enter_context(replacing(report))
            write_report(page, subject, [example], {"Images": len(paths)})


def _write_stream(
    stream: StreamFusion, count: int, camera: Camera | None, out: Path, files: ExitStack
) -> None:
    if out.is_dir() and any(out.iterdir()):
        raise InputError(f"{out} is not empty; choose a new folder")
    results, scratch = iter(with_progress(stream, count)), files.enter_context(replacing(out))
    if out.suffix.lower() in VIDEO_CODECS:
        head = list(itertools.islice(results, 8))
        gaps_ns = np.diff([frame.stamp_ns for frame, _ in head])
        period_ns = np.median(gaps_ns) if len(gaps_ns) else 0
        rate_hz = round(1e9 / period_ns, 2) if period_ns > 1e6 else 10
        write_video(scratch, (fused.image for _, fused in itertools.chain(head, results)), rate_hz)
    elif out.suffix.lower() in IMAGE_SUFFIXES:
        (_, fused), *more = itertools.islice(results, 2)
        if more:
            raise InputError(
                f"there are several pairs, which {out} cannot hold; give a video or a folder"
            )
        scratch.write_bytes(encode_image(fused.image, out))
    else:  # KITTI's layout, which `loops` reads
        (scratch / "images").mkdir(parents=True)
        with (scratch / "times.txt").open("w") as times:
            for number, (frame, fused, png) in enumerate(map_ahead(_with_png, results)):
                (scratch / "images" / f"{number:06d}.png").write_bytes(png)
                print(f"{Decimal(frame.stamp_ns).scaleb(-9):f}", file=times)
                camera, image = camera or frame.camera, fused.image
        if camera and camera.if_it_fits(image):
            _write_calibration(camera.resized(*image.shape[1::-1]), scratch)


def _with_png(result: tuple[Frame, Fused]) -> tuple[Frame, Fused, bytes]:
    return *result, encode_image(result[1].image, Path("frame.png"))


def _write_calibration(camera: Camera, folder: Path) -> None:
    if camera.distortion:  # which KITTI's file cannot hold
        write_camera_info(folder / FILE_NAME, camera)
    else:
        projection = (camera.matrix @ np.eye(3, 4)).ravel()
        (folder / "calib.txt").write_text(f"P0: {' '.join(map(str, projection))}\n")
