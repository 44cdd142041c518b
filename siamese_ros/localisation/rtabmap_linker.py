"""Selects the loop closures to send to RTAB-Map, and checks its graph for their acceptance."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.localisation.rtabmap import Link, MetricClosure, RtabmapGraph, build_link
from siamese_ros.localisation.rtabmap_track import OdometryHistory
from siamese_ros.settings import Settings, declare_setting

_NODE_TIMEOUT_S = 3  # RTAB-Map adds no later node while the robot is stationary
_MAX_QUEUE_LENGTH = 10_000


@dataclass(frozen=True)
class RtabmapSettings(Settings):
    """The settings of the RTAB-Map adapter."""

    rtabmap_node: str = declare_setting(
        "rtabmap", "The name of RTAB-Map's node, with any namespace."
    )
    base_frame: str = declare_setting("base_link", "RTAB-Map's `frame_id`.")
    odom_frame: str = declare_setting("odom", "The frame of the odometry that RTAB-Map is given.")
    max_gap_s: float = declare_setting(
        1.0, "The maximum time offset between an image and its RTAB-Map node.", bounds=(0.001, 10)
    )
    history_s: float = declare_setting(
        14400.0, "How long odometry is kept. An older match gets no link.", bounds=(10, 1e6)
    )


class Linker:
    """A queue of closures, with their outcomes in `counts`. `warn` takes a summary and a detail."""

    def __init__(self, settings: RtabmapSettings, warn: Callable[[str, object], None]) -> None:
        self.odometry_history = OdometryHistory(
            settings.odom_frame, settings.base_frame, settings.history_s
        )
        self.counts = Counter(accepted=0, refused=0, redundant=0, unusable=0)
        self._max_gap_s, self._warn = settings.max_gap_s, warn
        self._queue: deque[tuple[float, MetricClosure]] = deque()
        self._sent_links: list[Link] = []
        self._linked_queries: set[tuple[int, int]] = set()  # revisit id and query node stamp
        self._last_match_ns: dict[int, int] = {}  # of the latest link, by revisit id

    @property
    def pending_count(self) -> int:
        """The count of closures whose outcome requires another graph update."""
        return len(self._queue) + len(self._sent_links)

    def add_closure(self, closure: MetricClosure, now_s: float) -> None:
        """Queue `closure`, received at `now_s`, until RTAB-Map has created its nodes."""
        self._queue.append((now_s, closure))
        if len(self._queue) > _MAX_QUEUE_LENGTH:
            self._queue.popleft()
            self.drop_closure(f"the queue for RTAB-Map exceeds {_MAX_QUEUE_LENGTH:,} closures")

    def drop_closure(self, reason: object) -> None:
        """Count a closure that cannot be converted to a link, and warn with `reason`."""
        self.counts["unusable"] += 1
        self._warn("cannot convert a loop closure to a link", reason)

    def select_links(self, graph: RtabmapGraph, now_s: float) -> list[Link]:
        """Return the links to send before the next call, whose `graph` shows their acceptance.

        Closures of one revisit have correlated errors, so a query node gets only its most precise
        link, and consecutive links have different match nodes. A later lap may reuse a match node.
        """
        self._count_sent_links(graph)
        candidates = []
        for closure in self._pop_ready_closures(graph, now_s):
            try:
                link = build_link(closure, graph, self.odometry_history, self._max_gap_s)
                candidates.append((closure.revisit_id, link))
            except InputError as error:
                self.drop_closure(error)
        candidates.sort(
            key=lambda item: (item[1].query.stamp_ns, -np.linalg.slogdet(item[1].information)[1])
        )
        selected: dict[frozenset[int], Link] = {}
        for revisit_id, link in candidates:
            pair = frozenset((link.match.id, link.query.id))
            query, match_ns = (revisit_id, link.query.stamp_ns), link.match.stamp_ns
            repeats_match = self._last_match_ns.get(revisit_id) == match_ns
            is_correlated = query in self._linked_queries or repeats_match
            # If RTAB-Map rejected a second link between two nodes, it would remove the first.
            if len(pair) == 1 or pair in selected or graph.has_link(link) or is_correlated:
                self.counts["redundant"] += 1
            else:
                selected[pair] = link
                self._linked_queries.add(query)
                self._last_match_ns[revisit_id] = match_ns
        self._sent_links = list(selected.values())
        return list(self._sent_links)

    def _count_sent_links(self, graph: RtabmapGraph) -> None:
        for link in self._sent_links:
            self.counts["accepted" if graph.has_link(link) else "refused"] += 1
            if not graph.has_link(link):
                self._warn(
                    "RTAB-Map rejected a link",
                    f"from node {link.match.id} to {link.query.id}. Its log gives the cause, "
                    "such as an error above RGBD/OptimizeMaxError",
                )

    def _pop_ready_closures(self, graph: RtabmapGraph, now_s: float) -> list[MetricClosure]:
        """Dequeue closures that timed out, or whose nearest node is final as a later one exists."""
        last_stamps_ns = [node.stamp_ns for node in graph.nodes[-2:]]
        cutoff_ns = sum(last_stamps_ns) // 2 if len(last_stamps_ns) == 2 else 0
        ready, queue, self._queue = [], self._queue, deque()
        for received_s, closure in queue:
            if closure.query.stamp_ns < cutoff_ns or now_s - received_s > _NODE_TIMEOUT_S:
                ready.append(closure)
            else:
                self._queue.append((received_s, closure))
        return ready
