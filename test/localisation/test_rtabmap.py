"""Tests of the conversion of loop closures to RTAB-Map links."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from siamese_ros.errors import InputError
from siamese_ros.geometry.se3 import compute_relative_pose, se3_exp, se3_log
from siamese_ros.localisation.rtabmap import RtabmapGraph, RtabmapNode, build_link
from siamese_ros.localisation.rtabmap_linker import Linker, RtabmapSettings
from test.localisation.rtabmap_drive import (
    COVARIANCE,
    EXTRINSICS,
    compute_base_pose,
    make_metric_closure,
    make_odometry_transforms,
    make_rtabmap_graph,
    make_static_transforms,
    make_transform_message,
    to_stamp_ns,
)

LATERAL_OFFSET = se3_exp(np.array([0, 0, 0, 0, 3.0, 0]))


def make_linker(transforms, warnings=None, **overrides):
    messages = [] if warnings is None else warnings
    linker = Linker(
        RtabmapSettings(**overrides), lambda *parts: messages.append("{}: {}".format(*parts))
    )
    for message in make_static_transforms():
        linker.odometry_history.add_transform(message, static=True)
    for message in transforms:
        linker.odometry_history.add_transform(message, static=False)
    return linker


def get_id_pairs(links):
    return [(link.match.id, link.query.id) for link in links]


@pytest.fixture(scope="module")
def history():
    return make_linker(make_odometry_transforms()).odometry_history


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(0, 9), st.floats(10, 20), st.tuples(*[st.sampled_from(sorted(EXTRINSICS))] * 2))
def test_build_link_returns_true_pose_between_nearest_nodes(history, match_s, query_s, cameras):
    link = build_link(
        make_metric_closure(match_s, query_s, cameras=cameras), make_rtabmap_graph(), history, 1
    )
    node_s = link.match.id - 1, link.query.id - 1
    assert np.abs(np.subtract(node_s, (match_s, query_s))).max() < 0.5001
    assert link.match_from_query == pytest.approx(
        compute_relative_pose(*map(compute_base_pose, node_s)), abs=1e-5
    )


def test_build_link_information_is_translation_first_in_query_frame(history):
    covariance_root = np.random.default_rng(0).normal(0, 0.01, (6, 6))
    exact_closure = make_metric_closure(
        2, 13, covariance=covariance_root @ covariance_root.T, cameras=("side", "front")
    )
    link, errors = build_link(exact_closure, make_rtabmap_graph(), history, 1), []
    for error in 1e-3 * covariance_root.T:  # in the convention of `LoopClosure`
        pose = exact_closure.match_from_query.copy()
        pose[:3, :3] = se3_exp(np.r_[error[3:], 0, 0, 0])[:3, :3] @ pose[:3, :3]
        pose[:3, 3] += error[:3]
        perturbed = build_link(
            replace(exact_closure, match_from_query=pose), make_rtabmap_graph(), history, 1
        )
        twist = se3_log(compute_relative_pose(link.match_from_query, perturbed.match_from_query))
        errors.append(1e3 * np.r_[twist[3:], twist[:3]])
    whitened = np.array(errors) @ link.information @ np.transpose(errors)
    assert whitened == pytest.approx(np.eye(6), abs=0.01)


@pytest.mark.parametrize(("match_s", "query_s"), [(2.4, 12), (2, 12.4), (1.6, 11.6)])
def test_build_link_adds_odometry_covariance(history, match_s, query_s):
    link = build_link(
        make_metric_closure(match_s, query_s, covariance=1e-10 * np.eye(6)),
        make_rtabmap_graph(),
        history,
        1,
    )
    sigmas_m = np.linalg.inv(link.information).diagonal()[:3] ** 0.5
    assert ((sigmas_m > 0.01) & (sigmas_m < 0.05)).all()


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
def test_build_link_rejects_invalid_covariance(history, scale):
    covariance = COVARIANCE.copy()
    covariance[2, 2] = scale
    with pytest.raises(InputError, match="not positive definite"):
        build_link(
            make_metric_closure(2, 12, covariance=covariance), make_rtabmap_graph(), history, 1
        )


def test_build_link_rejects_image_beyond_max_gap(history):
    sparse_graph = make_rtabmap_graph(seconds=(0, 4, 12))
    with pytest.raises(InputError, match="no node within 1 s"):
        build_link(make_metric_closure(2.5, 12), sparse_graph, history, 1)
    assert build_link(make_metric_closure(2.5, 12), sparse_graph, history, 2).match.id == 5


def test_build_link_skips_earlier_session_node_with_same_stamp(history):
    nodes = [
        RtabmapNode(1, to_stamp_ns(2.3), compute_base_pose(7)),
        RtabmapNode(50, to_stamp_ns(2), compute_base_pose(2)),
        *make_rtabmap_graph(seconds=[12]).nodes,
    ]
    assert (
        build_link(make_metric_closure(2.3, 12), RtabmapGraph(nodes, ()), history, 1).match.id == 50
    )


def test_build_link_rejects_wrong_base_frame_and_accepts_planar_pose(history):
    with pytest.raises(InputError, match="base_frame and odom_frame must be"):
        build_link(
            make_metric_closure(2, 12),
            make_rtabmap_graph(lambda s: compute_base_pose(s) @ EXTRINSICS["front"]),
            history,
            1,
        )
    ramp_tilt = se3_exp(np.array([0, 0.1, 0, 0, 0, 0.3]))
    tilted_history = make_linker(
        make_odometry_transforms(lambda s: compute_base_pose(s) @ ramp_tilt)
    ).odometry_history
    assert get_id_pairs(
        [build_link(make_metric_closure(2, 12), make_rtabmap_graph(), tilted_history, 1)]
    ) == [(3, 13)]


def test_build_link_rejects_propagation_across_odometry_jump():
    def trajectory(seconds):
        return (
            compute_base_pose(seconds)
            if seconds < 12.15
            else LATERAL_OFFSET @ compute_base_pose(seconds)
        )

    history = make_linker(make_odometry_transforms(trajectory)).odometry_history
    with pytest.raises(InputError, match="jumped"):
        build_link(make_metric_closure(2, 12.3), make_rtabmap_graph(trajectory), history, 1)
    link = build_link(make_metric_closure(2, 13.3), make_rtabmap_graph(trajectory), history, 1)
    assert link.match_from_query == pytest.approx(
        compute_relative_pose(compute_base_pose(2), compute_base_pose(13)), abs=1e-5
    )


def test_build_link_rejects_repeated_stamps():
    history = make_linker(
        make_odometry_transforms(until_s=5) + make_odometry_transforms()
    ).odometry_history
    with pytest.raises(InputError, match="jumped"):
        build_link(make_metric_closure(2, 12), make_rtabmap_graph(), history, 1)
    assert get_id_pairs(
        [build_link(make_metric_closure(7, 17), make_rtabmap_graph(), history, 1)]
    ) == [(8, 18)]


def test_get_pose_with_base_below_odometry_child():
    linker, footprint_from_base = make_linker([]), se3_exp(np.array([0, 0, 0.5, 0.2, 0, 0.1]))
    linker.odometry_history.add_transform(
        make_transform_message("footprint", "base_link", 0, footprint_from_base), static=True
    )
    linker.odometry_history.add_transform(
        make_transform_message("/odom", "footprint", 3, compute_base_pose(3)), static=False
    )
    assert linker.odometry_history.get_pose(to_stamp_ns(3)) == pytest.approx(
        compute_base_pose(3) @ footprint_from_base
    )


@pytest.mark.parametrize(
    ("until_s", "overrides", "expected_message"),
    [
        (20, {"odom_frame": "wheels"}, "no transform from 'wheels' to 'base_link'"),
        (30, {"history_s": 10.0}, "odometry lookup failed: no pose is within"),
        (5, {}, "odometry lookup failed: no pose is within"),
    ],
)
def test_select_links_warns_on_missing_odometry(until_s, overrides, expected_message):
    linker = make_linker(make_odometry_transforms(until_s=until_s), warnings := [], **overrides)
    linker.add_closure(make_metric_closure(2, 12), 0)
    assert not linker.select_links(make_rtabmap_graph(), 0)
    assert expected_message in warnings[0]


def test_select_links_keeps_most_precise_closure_per_node():
    linker = make_linker(make_odometry_transforms())
    for match_s, query_s, covariance_scale in [
        (2.1, 11.9, 9),
        (3, 12.1, 1),
        (3.1, 13, 9),
        (4, 14, 9),
    ]:
        linker.add_closure(
            make_metric_closure(match_s, query_s, covariance=covariance_scale * COVARIANCE), 0
        )
    assert get_id_pairs(linker.select_links(make_rtabmap_graph(), 0)) == [(4, 13), (5, 15)]
    linker.add_closure(make_metric_closure(4, 15), 1)
    linker.add_closure(make_metric_closure(4, 16, revisit_id=1), 1)
    assert get_id_pairs(linker.select_links(make_rtabmap_graph(), 1)) == [(5, 17)]
    assert linker.counts["redundant"] == 3


def test_select_links_links_every_lap_of_one_revisit():
    linker, multi_lap_graph = (
        make_linker(make_odometry_transforms(until_s=40)),
        make_rtabmap_graph(seconds=range(41)),
    )
    for query_s in range(10, 40):
        linker.add_closure(make_metric_closure(query_s % 10, query_s), 0)
    assert get_id_pairs(linker.select_links(multi_lap_graph, 0)) == [
        (n % 10 + 1, n + 1) for n in range(10, 40)
    ]


def test_select_links_skips_already_linked_nodes():
    linker = make_linker(make_odometry_transforms())
    for revisit_id, times_s in enumerate([(2, 12), (5, 5.2), (4, 14), (4.1, 14.1)]):
        linker.add_closure(make_metric_closure(*times_s, revisit_id), 0)
    assert get_id_pairs(linker.select_links(make_rtabmap_graph(links=[(13, 3)]), 0)) == [(5, 15)]


def test_select_links_waits_for_later_node_until_timeout():
    linker = make_linker(make_odometry_transforms())
    linker.add_closure(make_metric_closure(2.8, 12.8), 0)
    assert not linker.select_links(make_rtabmap_graph(seconds=range(13)), 1)
    assert get_id_pairs(linker.select_links(make_rtabmap_graph(seconds=range(15)), 2)) == [(4, 14)]
    linker.add_closure(make_metric_closure(4.2, 14.2), 2)
    assert not linker.select_links(make_rtabmap_graph(seconds=range(15)), 3)
    assert get_id_pairs(linker.select_links(make_rtabmap_graph(seconds=range(15)), 6)) == [(5, 15)]


def test_select_links_counts_accepted_and_rejected_links():
    linker = make_linker(make_odometry_transforms(), warnings := [])
    linker.add_closure(make_metric_closure(2, 12), 0)
    linker.add_closure(make_metric_closure(3, 13), 0)
    linker.select_links(make_rtabmap_graph(), 0)
    assert linker.pending_count == 2
    linker.select_links(make_rtabmap_graph(links=[(13, 3)]), 1)
    assert (linker.counts["accepted"], linker.counts["refused"], linker.pending_count) == (1, 1, 0)
    assert "rejected a link: from node 4 to 14" in warnings[0]
