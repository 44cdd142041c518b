"""Pairs two cameras' frames by timestamp, tolerating drops, unequal rates and time jumps."""

from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

from siamese_ros.settings import Settings, declare_setting

T = TypeVar("T")
NEAR, FAR = 0, 1


@dataclass(frozen=True)
class PairingSettings(Settings):
    """The timestamp tolerance of a pair."""

    tolerance_ms: float = declare_setting(
        20.0, "Maximum difference between the timestamps of a pair.", bounds=(0, 1000)
    )


class ApproximateTimeSynchroniser(Generic[T]):
    """A synchroniser that emits pairs in order, and uses a frame at most once.

    `min_offset_ns` is the far minus near timestamp of smallest magnitude since the last pair.
    """

    def __init__(self, settings: PairingSettings, capacity: int = 30) -> None:
        self._tolerance_ns = round(settings.tolerance_ms * 1e6)
        self._queues: list[deque[tuple[int, T]]] = [deque(maxlen=capacity), deque(maxlen=capacity)]
        self._last_ns: list[int | None] = [None, None]
        self._period_ns = [0, 0]
        # The side whose time jumped backwards, and the frames that it had queued at the jump.
        self._jump_side = NEAR
        self._pre_jump_frames: list[tuple[int, T]] | None = None
        self.min_offset_ns: int | None = None

    def add_frame(self, side: int, stamp_ns: int, frame: T) -> list[tuple[T, T]]:
        """Queue `frame` for `side`, and return the (near, far) pairs that are now final."""
        last_ns, self._last_ns[side] = self._last_ns[side], stamp_ns
        pairs = []
        if last_ns is not None and stamp_ns < last_ns:
            pairs = self.flush_pairs()
            both_jumped = self._jump_side != side and self._pre_jump_frames is not None
            self._jump_side = side
            self._pre_jump_frames = None if both_jumped else list(self._queues[side])
            self._queues[side].clear()
        elif match := self._pop_pre_jump_match(side, stamp_ns):
            return [(frame, match[1]) if side == NEAR else (match[1], frame)]
        self._period_ns[side] = 0 if last_ns is None else max(stamp_ns - last_ns, 0)
        self._queues[side].append((stamp_ns, frame))
        if (opposite_ns := self._last_ns[1 - side]) is not None:
            offset_ns = stamp_ns - opposite_ns if side == FAR else opposite_ns - stamp_ns
            if self.min_offset_ns is None or abs(offset_ns) < abs(self.min_offset_ns):
                self.min_offset_ns = offset_ns
        return pairs + self._pop_pairs(wait_for_closer_frame=True)

    def _pop_pre_jump_match(self, side: int, stamp_ns: int) -> tuple[int, T] | None:
        """Match a looping bag's final frame that arrives after the opposite side has restarted."""
        if self._jump_side == side or not self._pre_jump_frames:
            return None
        for index, (queued_ns, _) in enumerate(self._pre_jump_frames):
            if abs(queued_ns - stamp_ns) <= self._tolerance_ns:
                return self._pre_jump_frames.pop(index)
        return None

    @property
    def is_within_tolerance(self) -> bool:
        """Whether the latest timestamps of the two sides differ by at most the tolerance."""
        near, far = self._last_ns
        return near is not None and far is not None and abs(near - far) <= self._tolerance_ns

    def flush_pairs(self) -> list[tuple[T, T]]:
        """Return the pairs that were deferred because a closer frame could still arrive."""
        return self._pop_pairs(wait_for_closer_frame=False)

    def flush_frames(self, side: int) -> list[T]:
        """Remove and return the unpaired frames of `side`."""
        frames = [frame for _, frame in self._queues[side]]
        self._queues[side].clear()
        return frames

    def _pop_pairs(self, wait_for_closer_frame: bool) -> list[tuple[T, T]]:
        pairs, indices = [], [0, 0]
        while all(indices[side] < len(self._queues[side]) for side in (NEAR, FAR)):
            stamps = [self._queues[side][indices[side]][0] for side in (NEAR, FAR)]
            earlier = NEAR if stamps[NEAR] <= stamps[FAR] else FAR
            queue, offset_ns = self._queues[earlier], abs(stamps[FAR] - stamps[NEAR])
            is_last = indices[earlier] + 1 == len(queue)
            predicted_ns = stamps[earlier] + self._period_ns[earlier]
            next_ns = predicted_ns if is_last else queue[indices[earlier] + 1][0]
            is_next_closer = abs(next_ns - stamps[1 - earlier]) < offset_ns
            if offset_ns > self._tolerance_ns or (is_next_closer and not is_last):
                indices[earlier] += 1
            elif is_next_closer and wait_for_closer_frame:
                break
            else:
                near, far = (self._pop_frame(side, indices[side]) for side in (NEAR, FAR))
                pairs.append((near, far))
                indices, self.min_offset_ns, self._pre_jump_frames = [0, 0], None, None
        return pairs

    def _pop_frame(self, side: int, index: int) -> T:
        """Remove and return the frame at `index` of `side`, and discard all older ones."""
        for _ in range(index):
            self._queues[side].popleft()
        return self._queues[side].popleft()[1]
