"""Frame-by-frame fusion of two recordings."""

import heapq
import itertools
import logging
from collections import deque
from collections.abc import Iterator

from siamese_ros.errors import InputError
from siamese_ros.evaluation.reports.fusion import FusionExample
from siamese_ros.fusion import Fused, Fuser
from siamese_ros.fusion.synchroniser import FAR, NEAR, ApproximateTimeSynchroniser, PairingSettings
from siamese_ros.geometry.stereo_calibration import RigCalibration
from siamese_ros.io.frames import Frame, Source

logger = logging.getLogger(__name__)

_MAX_EXAMPLE_COUNT = 6
_MAX_PENDING_FRAMES = 30


class FusionReplay:
    """An iterable of every near frame with its fusion result, which fills `counts` and `examples`.

    An unpaired frame is passed through unchanged. If `calibration` is None, the intrinsics attached
    to the frames are used where available.
    """

    def __init__(
        self,
        sources: tuple[Source, Source],
        fuser: Fuser,
        pairing_settings: PairingSettings,
        calibration: RigCalibration | None,
        collect_examples: bool,
    ) -> None:
        self._sources, self._fuser, self._pairing_settings = sources, fuser, pairing_settings
        self._calibration = calibration
        self._example_stride = 0
        if collect_examples:
            self._example_stride = max(min(map(len, sources)) // _MAX_EXAMPLE_COUNT, 1)
        self.counts = {"Fused": 0, "Unpaired": 0, "Not aligned": 0, "Skipped": 0}
        self.examples: list[FusionExample] = []

    def __iter__(self) -> Iterator[tuple[Frame, Fused]]:
        pair_indices = itertools.count()
        for near, far in self._pair_frames():
            if far is None:
                yield near, Fused.from_single_image(near.image)
                continue
            fused = self._fuser.fuse(near.image, far.image, self._select_calibration(near, far))
            self.counts["Fused" if fused.aligned else "Not aligned"] += 1
            self.counts["Unpaired"] -= 2
            pair_index = next(pair_indices)
            is_example = self._example_stride and pair_index % self._example_stride == 0
            if is_example and len(self.examples) < _MAX_EXAMPLE_COUNT:
                inputs = {"Near": near.image, "Far": far.image}
                self.examples.append(FusionExample.from_images(f"Pair {pair_index}", inputs, fused))
            yield near, fused
        if not self.counts["Fused"] + self.counts["Not aligned"]:
            message = f"no frames pair within {self._pairing_settings.tolerance_ms:g} ms"
            if (offset_ns := self._synchroniser.min_offset_ns) is not None:
                message += f": the nearest stamps are {abs(offset_ns) / 1e6:.1f} ms apart"
            raise InputError(message)

    def _select_calibration(self, near: Frame, far: Frame) -> RigCalibration | None:
        recorded = RigCalibration(near.camera, far.camera) if near.camera and far.camera else None
        calibration = self._calibration or recorded
        return calibration.get_if_compatible(near.image, far.image) if calibration else None

    def _pair_frames(self) -> Iterator[tuple[Frame, Frame | None]]:
        """Yield every near frame in order, with its synchronised far frame or None."""
        self._synchroniser: ApproximateTimeSynchroniser[Frame] = ApproximateTimeSynchroniser(
            self._pairing_settings, _MAX_PENDING_FRAMES
        )
        pending: deque[Frame] = deque()

        def pop_pending(pairs: list[tuple[Frame, Frame]]) -> Iterator[tuple[Frame, Frame | None]]:
            for near, far in pairs:
                while near in pending:
                    frame = pending.popleft()
                    yield frame, far if frame is near else None

        streams = self._read_frames(NEAR), self._read_frames(FAR)
        for _, side, frame in heapq.merge(*streams, key=lambda item: item[0]):
            if side == NEAR:
                pending.append(frame)
            yield from pop_pending(self._synchroniser.add_frame(side, frame.stamp_ns, frame))
            if len(pending) > _MAX_PENDING_FRAMES:
                yield pending.popleft(), None
        yield from pop_pending(self._synchroniser.flush_pairs())
        yield from ((frame, None) for frame in pending)

    def _read_frames(self, side: int) -> Iterator[tuple[tuple[int, int, int], int, Frame]]:
        """Yield (sort key, `side`, frame). The key increases even if stamps repeat or jump back."""
        jump_count, repeat_count, previous_ns = 0, 0, None
        for frame in self._sources[side].read_frames():
            if not isinstance(frame, Frame):
                logger.warning("skipping a frame: %s", frame.reason)
                self.counts["Skipped"] += 1
                continue
            if previous_ns is not None and frame.stamp_ns < previous_ns - 10**9:
                jump_count += 1
            repeat_count = repeat_count + 1 if frame.stamp_ns == previous_ns else 0
            previous_ns = frame.stamp_ns
            self.counts["Unpaired"] += 1
            yield (jump_count, frame.stamp_ns, repeat_count), side, frame
