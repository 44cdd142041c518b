import numpy as np
import pytest

from siamese_ros.evaluation import cases
from siamese_ros.matching.pair_classifier import LikelihoodModel
from training.matching.likelihood import (
    fit_logistic_model,
    fit_pair_models,
    load_held_out_likelihood,
)
from training.matching.samples import Sample, collect_pair_samples


def test_fit_logistic_model_recovers_coefficients_and_clamps_negative_ones():
    rng = np.random.default_rng(0)
    feature_a, feature_b = rng.normal(size=(2, 5000))
    labels = rng.random(5000) < 1 / (1 + np.exp(1 - 2 * feature_a + 0.3 * feature_b))
    samples = [
        Sample("", "", label, {"a": a, "b": b})
        for label, a, b in zip(labels, feature_a, feature_b, strict=True)
    ]
    coefficients = fit_logistic_model(samples, "ab", np.ones(5000))
    assert coefficients == pytest.approx({"bias": -1, "a": 2, "b": 0}, abs=0.15)
    assert fit_logistic_model(samples, "ab", np.ones(5000), bias=1.5)["bias"] == 1.5


def test_fit_pair_models_separates_aliased_corridors_from_revisits():
    kinds = ("rendered block", "rendered corridors")
    selected_cases = [case for case in cases.generate_synthetic_cases(9) if case.kind in kinds]
    samples = [sample for case in selected_cases for sample in collect_pair_samples(case, "")]
    classifier = LikelihoodModel(fit_pair_models(samples))
    predictions = [
        min(classifier.compute_logit(model, sample.features) for model in ("chance", "look_alike"))
        > 0
        for sample in samples
    ]
    assert np.mean(np.equal(predictions, [sample.is_positive for sample in samples])) > 0.9


def test_load_held_out_likelihood_covers_every_camera():
    shipped = LikelihoodModel.load()
    for case in cases.RECORDINGS:
        held_out = load_held_out_likelihood(case.camera)
        assert held_out.weights.keys() == shipped.weights.keys()
        assert held_out != shipped
