"""The loop closure section of `benchmarks.matching`."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context

import numpy as np

from benchmarks.figures import format_status, print_table
from siamese_ros.evaluation import cases
from siamese_ros.evaluation.cases import Case
from siamese_ros.evaluation.ground_truth import MatchLabel
from siamese_ros.evaluation.metrics import LabelledSession, LoopScore
from siamese_ros.evaluation.replay import replay_frames
from siamese_ros.matching import Matcher, Result
from training.matching.likelihood import load_held_out_likelihood

# Per recording: the target recall, the target recall without delayed closures, and RTAB-Map's
# recall and false loop count from a single measurement.
_RECORDING_TARGETS = (
    *((0.99, 0.82, "0.94, 1"), (0.95, 0.83, "0.95, 0")),
    *((0.98, 0.87, "0.81, 1"), (0.97, 0.86, "0.07, 2"), (0.92, 0.59, "0.01, 0")),
    *((0.85, 0, "0.78, 0"), (0.90, 0, "0.52, 0"), (0.97, 0, "0.98, 2"), (0.85, 0, "0.48, 7")),
    *((0.96, 0, "0.69, 1"), (0.96, 0, "0.11, 2"), (0.80, 0, "0.00, 1")),
)
_DEGRADED_RECALL_TARGETS = (0.9, 35 / 44)
_GARAGE_LAP_FRAME_COUNT = 375
_SCORE_BIN_EDGES = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.01)


@dataclass(frozen=True)
class CaseResult:
    """The loop closure results of one case."""

    score: LoopScore
    immediate_count: int  # true closures that were published without delay
    first_delay_frames: int  # from the first true closure to its publication
    detected_frames: set[int]  # revisit frames with a true closure
    keyframe_frames: list[int]  # frames that became keyframes
    match_scores: list[tuple[float, bool]]  # online score and distance label of each best match


def evaluate_case(case: Case, model: str = "", held_out: bool = False) -> CaseResult:
    """Run `case` with default settings. If `held_out`, use weights fitted without its camera."""
    sequence, ground_truth = case.load()
    match_scores = []

    def record_match(_: object, result: Result) -> None:
        if match := result.match:
            label = ground_truth.classify_match(result.frame, match.keyframe.frame)
            if label is not MatchLabel.IGNORED:
                match_scores.append((match.score, label is MatchLabel.TRUE_POSITIVE))

    likelihood = load_held_out_likelihood(case.camera) if held_out else None
    with Matcher(model=model, likelihood=likelihood) as matcher:
        labelled_run = LabelledSession(replay_frames(matcher, sequence, record_match), ground_truth)
    entries = labelled_run.log.entries
    delays = {
        entry.frame: (entry.decided_at or 0) - entry.frame
        for entry in entries
        if entry.loop
        and labelled_run.match_labels[entry.frame] is MatchLabel.TRUE_POSITIVE
        and entry.frame in ground_truth.revisits
    }
    return CaseResult(
        score=labelled_run.compute_loop_score(),
        immediate_count=list(delays.values()).count(0),
        first_delay_frames=next(iter(delays.values()), 0),
        detected_frames=set(delays),
        keyframe_frames=[entry.frame for entry in entries if entry.keyframe is not None],
        match_scores=match_scores,
    )


def _format_score(score: LoopScore) -> str:
    return f"{score.recall:.3f} ({score.found}/{score.revisits}), {score.false_loops}"


def _format_recall_status(score: LoopScore, min_recall: float) -> str:
    return format_status((score.recall or 0) >= min_recall and not score.false_loops)


def _report_recordings(results: list[CaseResult], held_out_results: list[CaseResult]) -> None:
    rows = []
    for case, result, held_out, (min_recall, min_immediate_recall, baseline) in zip(
        cases.RECORDINGS, results, held_out_results, _RECORDING_TARGETS, strict=True
    ):
        immediate_recall = result.immediate_count / result.score.revisits
        row = [case.name, _format_score(result.score), _format_score(held_out.score)]
        row += [str(min_recall), _format_recall_status(result.score, min_recall), baseline]
        row.append(f"{immediate_recall:.2f}")
        if min_immediate_recall:
            status = format_status(immediate_recall >= min_immediate_recall)
            row += [str(min_immediate_recall), status]
        else:
            row += ["", ""]
        rows.append([*row, str(result.first_delay_frames)])
    header = ["Dataset", "Ours", "Held out", "Target", "", "RTAB-Map"]
    header += ["Immediate", "Target", "", "Delay"]
    print_table("Recall, false loops. Delay is in frames, for the first closure", header, rows)


def _report_garage_laps(results: list[CaseResult]) -> None:
    result = results[[case.camera for case in cases.RECORDINGS].index("garage")]
    lap_length = _GARAGE_LAP_FRAME_COUNT
    last_lap_start = max(result.detected_frames) + 1 - lap_length
    recall = sum(index >= last_lap_start for index in result.detected_frames) / lap_length
    first_lap_count = sum(index < lap_length for index in result.keyframe_frames)
    final_count = len(result.keyframe_frames)
    size_status = format_status(final_count <= 2 * first_lap_count)
    rows = [
        ["Recall on the last lap", f"{recall:.3f}", "0.95", format_status(recall >= 0.95)],
        ["Final keyframe count", str(final_count), f"2 x {first_lap_count}", size_status],
    ]
    print_table("garage_laps", ["", "Ours", "Target", ""], rows)


def _report_score_calibration(held_out_results: list[CaseResult]) -> None:
    scores, is_correct = np.concatenate([result.match_scores for result in held_out_results]).T
    rows = []
    for low, high in itertools.pairwise(_SCORE_BIN_EDGES):
        in_bin = (scores >= low) & (scores < high)
        means = (f"{values[in_bin].mean():.2f}" for values in (scores, is_correct))
        rows.append([f"{low} to {min(high, 1)}", str(in_bin.sum()), *means])
    header = ["Score", "Frames", "Mean score", "Precision"]
    print_table("Best matches on the held-out datasets", header, rows)


def _report_degraded_cases(results: Iterable[CaseResult]) -> None:
    rows = []
    for case, result, target in zip(
        cases.HARD_POSITIVES, results, _DEGRADED_RECALL_TARGETS, strict=True
    ):
        status = _format_recall_status(result.score, target)
        rows.append([case.name, _format_score(result.score), f"{target:.2f}", status])
    print_table("Degraded inputs: recall, false loops", ["Dataset", "Ours", "Target", ""], rows)


def _report_by_kind(title: str, selected_cases: list[Case], results: Iterable[CaseResult]) -> None:
    scores_by_kind: dict[str, list[LoopScore]] = defaultdict(list)
    for case, result in zip(selected_cases, results, strict=True):
        scores_by_kind[case.kind].append(result.score)
    rows = []
    for kind, scores in scores_by_kind.items():
        revisit_count = sum(score.revisits for score in scores)
        detected_count = sum(score.found for score in scores)
        false_count = sum(score.false_loops for score in scores)
        recall = f"{detected_count / revisit_count:.2f}" if revisit_count else ""
        status = format_status(false_count == 0)
        rows.append([kind, str(len(scores)), recall, str(false_count), status])
    print_table(title, ["Kind", "Runs", "Recall", "False loops", ""], rows)


def _collect_unique_cases(
    generate_cases: Callable[[int], Iterable[Case]], seed_count: int
) -> list[Case]:
    cases_by_name = {case.name: case for seed in range(seed_count) for case in generate_cases(seed)}
    return list(cases_by_name.values())


def report_loop_closures(model: str, seed_count: int, worker_count: int) -> None:
    """Print the recall and false loop count on recorded, degraded and generated cases."""
    evaluate = partial(evaluate_case, model=model)
    with ProcessPoolExecutor(worker_count, get_context("spawn")) as pool:
        held_out_results = list(pool.map(partial(evaluate, held_out=True), cases.RECORDINGS))
        results = list(pool.map(evaluate, cases.RECORDINGS))
        _report_recordings(results, held_out_results)
        _report_garage_laps(results)
        _report_score_calibration(held_out_results)
        _report_degraded_cases(pool.map(evaluate, cases.HARD_POSITIVES))
        generators = (
            ("Hard negatives", cases.generate_negative_cases),
            ("Rendered", cases.generate_synthetic_cases),
        )
        for title, generate_cases in generators:
            selected_cases = _collect_unique_cases(generate_cases, seed_count)
            _report_by_kind(title, selected_cases, pool.map(evaluate, selected_cases))
