"""Loader for the public multi-focus image data sets."""

import numpy as np

from siamese_ros.evaluation.datasets import get_data_path
from siamese_ros.io.images.decoding import read_image


def load_focus_scenes(name: str, suffixes: tuple[str, ...] = ("A", "B")) -> list[list[np.ndarray]]:
    """Return, for every scene NN of data set `name`, the images NN-<suffix>.jpg of `suffixes`."""
    paths = sorted(get_data_path("focus", name).glob("*-A.jpg"))
    return [
        [read_image(path.with_stem(path.stem[:-1] + suffix)) for suffix in suffixes]
        for path in paths
    ]
