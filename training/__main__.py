"""Train and export the models."""

from pathlib import Path
from typing import Annotated

import typer

from siamese_ros.cli.running import run_app
from siamese_ros.errors import InputError
from siamese_ros.evaluation import datasets
from training.fusion import paper as fusion_paper
from training.fusion import shipped as shipped_fusion
from training.keypoints.convert import convert_checkpoint
from training.loop import RunConfig
from training.matching import paper as matching_paper
from training.matching import shipped as shipped_matcher
from training.matching.likelihood import fit_likelihood

app = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True)

_PHOTO_DATASETS = ("scenes15", "camvid", "ecssd")

OutputOption = Annotated[
    Path,
    typer.Option(help="Directory for checkpoints, loss curves and results. Existing runs resume."),
]
StepsOption = Annotated[int, typer.Option(min=1, help="Optimiser steps.")]
BatchOption = Annotated[int, typer.Option(min=2, help="Image pairs per step and device.")]
DevicesOption = Annotated[
    int, typer.Option(min=1, help="GPU count or, without a GPU, CPU process count.")
]
WorkersOption = Annotated[int, typer.Option(min=0, help="Data loader processes per device.")]
RecordingsOption = Annotated[
    list[Path] | None, typer.Option(help="Bag, video or image directory to train on. Repeatable.")
]
MaskedPhotosOption = Annotated[
    Path | None, typer.Option(help="Directory with images/ and masks/, or in PASCAL VOC layout.")
]


@app.command("matcher")
def train_matcher(
    out: OutputOption = Path("runs/matcher"),
    data: RecordingsOption = None,
    topic: Annotated[str, typer.Option(help="Camera topic, if a bag has several.")] = "",
    photos: Annotated[
        list[Path] | None, typer.Option(help="Photo directory that replaces the default datasets.")
    ] = None,
    backbone: Annotated[
        str, typer.Option(help="Directory with the backbone's model.safetensors.")
    ] = "",
    steps: Annotated[
        int | None, typer.Option(min=1, help="Optimiser steps. Default: 2000, or 300 with --data.")
    ] = None,
    keep_deep: Annotated[
        bool, typer.Option(help="Train only the shallow exit, and keep the shipped deep exit.")
    ] = False,
    batch: BatchOption = 16,
    seed: int = 0,
    devices: DevicesOption = 1,
    workers: WorkersOption = 0,
) -> None:
    """Train the shipped matcher or, with --data, fine-tune it. Write OUT/matcher.onnx.

    After fine-tuning, compare the new model with the shipped model on a test split.
    """
    config = RunConfig(out, steps or (300 if data else 2000), batch, seed, devices, workers)
    if data:
        shipped_matcher.fine_tune_matcher(config, data, topic, backbone)
    else:
        directories = photos or [datasets.get_data_path("photos", name) for name in _PHOTO_DATASETS]
        shipped_matcher.train_from_photos(config, directories, backbone, keep_deep)


@app.command("keypoints")
def convert_keypoints(
    checkpoint: Annotated[Path, typer.Argument(help="EdgePoint2's weights/S64.pth.")],
    out: Annotated[Path, typer.Option(help="Output directory.")] = Path("runs/keypoints"),
) -> None:
    """Convert the published keypoint network. Writes OUT/keypoints.onnx."""
    convert_checkpoint(checkpoint, out)


@app.command("likelihood")
def train_likelihood(
    out: OutputOption = Path("runs/likelihood"),
    model: Annotated[str, typer.Option(help="ONNX file that replaces the shipped model.")] = "",
    workers: Annotated[int, typer.Option(min=1, help="Feature extraction processes.")] = 2,
) -> None:
    """Fit the loop closure likelihood. Write OUT/likelihood.json and OUT/left_out.json."""
    fit_likelihood(out, model, workers)


@app.command("matching-paper")
def reproduce_matching_paper(
    out: OutputOption = Path("runs/matching-paper"),
    data: RecordingsOption = None,
    steps: StepsOption = 600,
    batch: BatchOption = 48,
    seeds: Annotated[int, typer.Option(min=1, help="Training runs per variant.")] = 3,
    devices: DevicesOption = 1,
    workers: WorkersOption = 0,
) -> None:
    """Train the matching paper's network and its ablations, and print their accuracy."""
    config = RunConfig(out, steps, batch, device_count=devices, worker_count=workers)
    matching_paper.run_ablations(config, datasets.get_data_path("sequences"), seeds, data or ())


@app.command("fusion")
def train_fusion(
    out: OutputOption = Path("runs/fusion"),
    photos: MaskedPhotosOption = None,
    rendered_only: Annotated[bool, typer.Option(help="Train on rendered images only.")] = False,
    steps: StepsOption = 12000,
    batch: BatchOption = 8,
    seed: int = 0,
    devices: DevicesOption = 1,
    workers: WorkersOption = 0,
) -> None:
    """Train the shipped fusion model. Write OUT/fusion.onnx."""
    config = RunConfig(out, steps, batch, seed, devices, workers)
    photo_directory = None if rendered_only else photos or datasets.get_data_path("photos", "ecssd")
    shipped_fusion.train_model(config, photo_directory)


@app.command("fusion-paper")
def reproduce_fusion_paper(
    out: OutputOption = Path("runs/fusion-paper"),
    photos: MaskedPhotosOption = None,
    variant: Annotated[
        list[str] | None,
        typer.Option(help=f"One of {', '.join(fusion_paper.VARIANTS)}. Default: all."),
    ] = None,
    width: Annotated[
        int, typer.Option(min=1, help="Channel count of the first stage.")
    ] = fusion_paper.Scale.width,
    crop: Annotated[
        int, typer.Option(min=32, max=256, help="Side length of the training crops, in pixels.")
    ] = fusion_paper.Scale.crop_px,
    learning_rate: float = fusion_paper.Scale.learning_rate,
    steps: StepsOption = fusion_paper.STEP_COUNT,
    batch: BatchOption = 8,
    seed: int = 0,
    devices: DevicesOption = 1,
    workers: WorkersOption = 0,
) -> None:
    """Train the fusion paper's network and its ablations, and print their scores on Lytro."""
    if unknown_variants := set(variant or ()) - set(fusion_paper.VARIANTS):
        raise InputError(
            f"unknown --variant {', '.join(unknown_variants)}; "
            f"expected one of {', '.join(fusion_paper.VARIANTS)}"
        )
    fusion_paper.run_ablations(
        RunConfig(out, steps, batch, seed, devices, workers),
        photo_directory=photos or datasets.get_data_path("photos", "ecssd"),
        lytro_directory=datasets.get_data_path("focus", "lytro"),
        scale=fusion_paper.Scale(width, crop, learning_rate),
        variants=variant or list(fusion_paper.VARIANTS),
    )


if __name__ == "__main__":
    run_app(app)
