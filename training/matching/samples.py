"""Features of true and false matches in a sequence, as the sequence filter would select them."""

from dataclasses import dataclass

import numpy as np

from siamese_ros.evaluation.cases import Case
from siamese_ros.evaluation.ground_truth import MatchLabel
from siamese_ros.mapping.features import INPUT_SIZE
from siamese_ros.mapping.landmarks import Keypoints
from siamese_ros.mapping.records import KeyframeRecord
from siamese_ros.matching import Keyframe, Matcher, Motion
from siamese_ros.matching.background_executor import defer_call
from siamese_ros.matching.background_model import BackgroundModel
from siamese_ros.matching.keyframe_selector import (
    KeyframeSelector,
    OverlapEstimate,
    ViewpointChange,
)
from siamese_ros.matching.pair_classifier import LikelihoodModel, PairFeatures, compute_score_inputs
from siamese_ros.matching.verification import Query, Verifier

_TARGET_QUERY_COUNT = 300  # longer sequences are subsampled, with a stride of length // this
_MAX_CANDIDATE_COUNT = 6
_MIN_NEGATIVE_CONTRAST = 0.45  # false matches at or below this skip geometric verification
_NO_KEYFRAME = -9  # an id whose successor window contains no keyframe


@dataclass(frozen=True)
class Sample:
    """The classifier features and the label of one image pair, with its case's kind and camera."""

    kind: str
    camera: str
    is_positive: bool
    features: dict[str, float]


def collect_pair_samples(case: Case, model: str) -> list[Sample]:
    """Pair each query with its best true match, and with the successor of the last false match."""
    sequence, ground_truth = case.load()
    positives: list[PairFeatures] = []
    negatives: list[PairFeatures] = []
    query_stride = max(len(sequence) // _TARGET_QUERY_COUNT, 1)
    with Matcher(model=model) as matcher:
        background = BackgroundModel(None)
        selector = KeyframeSelector(background, 0)

        def extract_keypoints(grey: np.ndarray) -> Keypoints:
            scene_mask = background.get_scene_mask(INPUT_SIZE)
            return matcher.keypoint_extractor.extract_keypoints(grey, scene_mask)

        verifier = Verifier(
            matcher.map, background, matcher.encoder.encode_image, extract_keypoints
        )
        frame_indices: list[int] = []  # by keyframe id
        descriptors: list[np.ndarray] = []
        false_match_id = _NO_KEYFRAME
        for frame_index, frame in enumerate(sequence):
            next_id = len(frame_indices)
            get_features = defer_call(matcher.encode_image, frame.image)
            features = get_features()
            decision = selector.classify_frame(
                get_features, OverlapEstimate(), Motion(), 1, next_id
            )
            if decision.change not in (ViewpointChange.FIRST, ViewpointChange.NEW):
                continue
            get_keypoints = defer_call(extract_keypoints, features.grey)
            query = Query(verifier, features, get_keypoints, decision)
            query_descriptor = background.subtract_mean_descriptor(features.descriptor)
            references = descriptors[: decision.exclusion_window_start]
            ranking = np.argsort([-query_descriptor @ reference for reference in references])
            labels = {
                int(i): ground_truth.classify_match(frame_index, frame_indices[i]) for i in ranking
            }
            true_ids = [i for i, label in labels.items() if label is MatchLabel.TRUE_POSITIVE]
            false_ids = [i for i, label in labels.items() if label is MatchLabel.FALSE_POSITIVE]
            successor_ids = [i for i in false_ids if false_match_id - 1 <= i <= false_match_id + 3]
            false_match_id = (
                query.select_best_keyframe(false_ids[:_MAX_CANDIDATE_COUNT])
                if false_ids
                else _NO_KEYFRAME
            )

            if next_id % query_stride == 0 and frame_index >= case.negatives_start_index:
                if true_ids and frame_index in ground_truth.revisits:
                    positives.append(_measure_pair(query, true_ids[:_MAX_CANDIDATE_COUNT], -np.inf))
                if successor_ids:
                    negatives.append(_measure_pair(query, successor_ids, _MIN_NEGATIVE_CONTRAST))
            keyframe = Keyframe(next_id, 0, frame_index, frame.stamp_ns, "", next_id, None)
            matcher.map.add_keyframe(KeyframeRecord(keyframe, features, None, get_keypoints()))
            frame_indices.append(frame_index)
            descriptors.append(features.descriptor)

    negatives.sort(key=lambda pair: -pair.match_score)
    return [
        Sample(case.kind, case.camera, is_positive, pair.classifier_inputs)
        for is_positive, pairs in ((True, positives), (False, negatives[: case.max_negative_count]))
        for pair in pairs
    ]


def _measure_pair(query: Query, keyframe_ids: list[int], min_contrast: float) -> PairFeatures:
    """Return the features of the best of `keyframe_ids`, verified if above `min_contrast`."""
    candidate = query.score_candidate(query.select_best_keyframe(keyframe_ids))
    if candidate.features.classifier_inputs["contrast"] > min_contrast:
        candidate = query.add_mirror_score(query.verify_geometry(candidate))
    return candidate.features


def collect_score_samples(case: Case, model: str, likelihood: LikelihoodModel) -> list[Sample]:
    """Run the complete matcher on `case`, and return one sample per frame for its best match."""
    sequence, ground_truth = case.load()
    samples = []
    with Matcher(model=model, likelihood=likelihood) as matcher:
        for frame in sequence:
            result = matcher.process(frame.image, frame.stamp_ns)
            best = matcher.stream.detector.best_track
            if result.match and best:
                label = ground_truth.classify_match(result.frame, result.match.keyframe.frame)
                features = compute_score_inputs(
                    best.observation.log_ratio, best.hypothesis.cumulative_score
                )
                if label is not MatchLabel.IGNORED:
                    samples.append(
                        Sample(case.kind, case.camera, label is MatchLabel.TRUE_POSITIVE, features)
                    )
    return samples
