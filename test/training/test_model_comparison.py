import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from siamese_ros.arrays import convert_to_grey, resize_image
from siamese_ros.mapping.features import INPUT_SIZE
from training.matching.clips import Clip
from training.matching.model_comparison import (
    AccuracyChange,
    _format_conclusion,
    compare_with_shipped_model,
)

SHIPPED_MODEL_PATH = Path(__file__).parents[2] / "siamese_ros/models/matcher.onnx"


@pytest.fixture(scope="module")
def clip(synthetic_frames):
    frames = synthetic_frames[:120:3]
    images = np.array([resize_image(convert_to_grey(frame.image), INPUT_SIZE) for frame in frames])
    return Clip(images, np.array([frame.stamp_ns for frame in frames]))


def test_split_frames_returns_disjoint_splits(clip):
    split_stamps_ns = [split.stamps_ns for split in clip.split_frames(2)]
    assert list(map(len, split_stamps_ns)) == [26, 7, 7]
    np.testing.assert_array_equal(np.concatenate(split_stamps_ns), clip.stamps_ns)


def test_compare_with_shipped_model_reports_no_difference_for_same_model(clip):
    report = compare_with_shipped_model(SHIPPED_MODEL_PATH, [clip])
    *_, pair_line, retrieval_line, conclusion = report.splitlines()
    assert all("margin of error 0.0 points" in line for line in (pair_line, retrieval_line))
    assert "is not significant" in conclusion


def test_compare_with_shipped_model_reports_constant_similarity_as_worse(clip, tmp_path):
    model = onnx.load(SHIPPED_MODEL_PATH)
    weights = next(entry for entry in model.metadata_props if entry.key == "similar_weights")
    weights.value = json.dumps([0] * len(json.loads(weights.value)))
    onnx.save(model, tmp_path / "constant.onnx")
    report = compare_with_shipped_model(tmp_path / "constant.onnx", [clip])
    assert "50.0% after (worse" in report
    assert report.endswith("Keep the shipped model.")


def test_accuracy_change_bounds_false_positive_rate_for_correlated_frames():
    rng = np.random.default_rng(0)

    def sample_scores(accuracy):
        return np.repeat(rng.random(60) < accuracy, 10).astype(float)

    def sample_sign(before, after):
        return AccuracyChange.from_scores(sample_scores(before), sample_scores(after), 10).sign

    assert np.mean([sample_sign(0.7, 0.7) != 0 for _ in range(200)]) < 0.05
    assert np.mean([sample_sign(0.5, 0.95) for _ in range(50)]) > 0.9


def test_format_conclusion_reports_regression_despite_improvement():
    increase, decrease = AccuracyChange(0.6, 0.8, 0.1), AccuracyChange(0.8, 0.6, 0.1)
    insignificant = AccuracyChange(0.7, 0.65, 0.1)
    assert "worse on one metric" in _format_conclusion([increase, decrease])
    assert "is better than the shipped model" in _format_conclusion([increase, insignificant])
