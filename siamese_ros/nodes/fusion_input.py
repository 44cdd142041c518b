"""Synchronisation of the near and far cameras, with a single-camera fallback on timeout."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial

from siamese_ros.errors import InputError
from siamese_ros.fusion.synchroniser import FAR, NEAR, ApproximateTimeSynchroniser, PairingSettings
from siamese_ros.io.messages import get_stamp_ns
from siamese_ros.nodes.inputs.subscriptions import CameraSubscription, Packet
from siamese_ros.nodes.runtime.process import NodeProcess
from siamese_ros.nodes.settings import InputSettings

_MIN_TIMEOUT_S = 0.5
_TIMEOUT_FRAMES = 2.5


class FusionMode(str, Enum):
    """The cameras that contribute to the output."""

    FUSING = "fusing"
    NEAR_ONLY = "near only"
    FAR_ONLY = "far only"


@dataclass(frozen=True)
class FusionJob:
    """A synchronised pair of frames, or a single camera's frame."""

    near: Packet | None
    far: Packet | None


class FusionInput:
    """Both camera subscriptions and their synchroniser. All methods run on the executor thread."""

    def __init__(
        self,
        process: NodeProcess,
        input_settings: InputSettings,
        pairing_settings: PairingSettings,
        on_job: Callable[[FusionJob], None],
        on_error: Callable[[InputError, str], None],
    ) -> None:
        self._on_job, self._on_error = on_job, on_error
        capacity = 200 if input_settings.reliability == "reliable" else 30
        self._synchroniser: ApproximateTimeSynchroniser[Packet] = ApproximateTimeSynchroniser(
            pairing_settings, capacity
        )
        self._tolerance_ms = pairing_settings.tolerance_ms
        self._last_arrival_s: list[float | None] = [None, None]
        self._period_s = [0.0, 0.0]
        self._unpaired_since_s: float | None = None
        self.mode = FusionMode.FUSING
        self.cameras = [
            CameraSubscription(process, name, input_settings, partial(self._on_image, side))
            for side, name in enumerate(("near/image", "far/image"))
        ]
        process.create_steady_timer(0.1, self._check_timeout)

    def _on_image(self, side: int, packet: Packet) -> None:
        try:
            stamp_ns = get_stamp_ns(packet.message)
        except InputError as error:
            self._on_error(error, self.cameras[side].topic)
            return
        if self._has_timed_out(side):  # the camera has resumed: restart the pairing timeout
            self._unpaired_since_s = None
        previous_s, self._last_arrival_s[side] = self._last_arrival_s[side], packet.arrival_s
        if previous_s is not None:  # limit the growth: one long interval is an outage
            self._period_s[side] = min(
                packet.arrival_s - previous_s, 2 * self._period_s[side] + _MIN_TIMEOUT_S
            )
        self._unpaired_since_s = self._unpaired_since_s or packet.arrival_s
        self._emit_pairs(self._synchroniser.add_frame(side, stamp_ns, packet))
        if (
            self.mode is FusionMode.NEAR_ONLY
            and side == FAR
            and self._synchroniser.is_within_tolerance
        ):
            self._unpaired_since_s = packet.arrival_s  # its near frame was already emitted
        self._check_timeout()

    def _emit_pairs(self, pairs: list[tuple[Packet, Packet]]) -> None:
        for near, far in pairs:
            self.mode, self._unpaired_since_s = FusionMode.FUSING, None
            self._on_job(FusionJob(near, far))

    @property
    def _timeout_s(self) -> float:
        return max(_MIN_TIMEOUT_S, _TIMEOUT_FRAMES * max(self._period_s))

    def _has_timed_out(self, side: int) -> bool:
        arrival_s, peer_arrival_s = self._last_arrival_s[side], self._last_arrival_s[1 - side]
        return arrival_s is None or (peer_arrival_s or 0) - arrival_s > self._timeout_s

    def _check_timeout(self) -> None:
        """Fall back to a single camera if no pair has formed within `_timeout_s`."""
        if (
            self._unpaired_since_s is None
            or time.monotonic() - self._unpaired_since_s < self._timeout_s
        ):
            return
        if pairs := self._synchroniser.flush_pairs():
            self._emit_pairs(pairs)
        elif self._has_timed_out(NEAR):
            self.mode = FusionMode.FAR_ONLY
            for packet in self._synchroniser.flush_frames(FAR):
                self._on_job(FusionJob(near=None, far=packet))
        else:
            self.mode = FusionMode.NEAR_ONLY
            for packet in self._synchroniser.flush_frames(NEAR):
                self._on_job(FusionJob(near=packet, far=None))

    def get_warnings(self) -> list[str]:
        """Return the subscription warnings, and the cause of a single-camera mode."""
        warnings = [camera.get_warning() for camera in self.cameras]
        offset_ns = self._synchroniser.min_offset_ns
        if self.mode is FusionMode.FAR_ONLY:
            warnings.append("near timed out")
        elif self.mode is FusionMode.NEAR_ONLY and self._has_timed_out(FAR):
            warnings.append("far timed out: passing near through")
        elif self.mode is FusionMode.NEAR_ONLY and offset_ns is not None:
            offset = f"{abs(offset_ns) / 1e6:.1f} ms {'after' if offset_ns > 0 else 'before'}"
            warnings.append(
                f"stamps never pair: far's are {offset} near's; synchronise the cameras or "
                f"increase tolerance_ms from {self._tolerance_ms:g}. Passing near through"
            )
        return warnings
