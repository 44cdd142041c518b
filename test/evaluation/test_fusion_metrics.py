import csv
from dataclasses import astuple

import numpy as np
import pytest

from siamese_ros.evaluation.fusion_metrics import score_fusion
from siamese_ros.io.images.decoding import read_image


def test_score_fusion_equals_reference_toolbox(data_directory):
    directory = data_directory / "focus" / "metric-reference"
    with (directory / "values.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["grey"] == "rounded"]
    assert len(rows) == 5
    for row in rows:
        source_paths = (directory.parent / row[name] for name in ("source_a", "source_b"))
        images = map(read_image, (*source_paths, directory / row["fused"]))
        expected = [float(row[name]) for name in ("q_nmi", "q_abf_2012", "q_y_floor", "q_cb")]
        assert astuple(score_fusion(*images)) == pytest.approx(expected, abs=1e-6)


def test_score_fusion_is_finite_for_constant_images():
    image = np.full((20, 20), 9, np.uint8)
    assert np.isfinite(astuple(score_fusion(image, image, image))).all()
