"""Decoding of the packet stream of a video topic to frames."""

import itertools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from siamese_ros.arrays import MAX_PIXELS
from siamese_ros.errors import InputError
from siamese_ros.io.messages import get_format, get_header, to_nanoseconds

# A format string contains a codec name (`h265`) or an encoder name (`hevc_nvenc`, `libx264`).
_DECODERS = {"264|avc": "h264", "265|hevc": "hevc", "av1": "libdav1d", "vp9|libvpx$": "vp9"}
_MAX_DELAY_PACKETS = 32  # the codecs allow 16


def _find_decoder_name(message: Any) -> str:
    format_name = get_format(message).lower()
    names = (name for pattern, name in _DECODERS.items() if re.search(pattern, format_name))
    return next(names, "")


def is_video(message: Any) -> bool:
    """Return whether `message`, which has one of the `IMAGE_TYPES`, is a video packet."""
    if hasattr(message, "step"):
        return False
    has_video_type = hasattr(message, "pts") or hasattr(message, "timestamp")
    return has_video_type or bool(_find_decoder_name(message))


@dataclass(frozen=True)
class DecodedFrame:
    """The result for one packet: a PyAV `frame`, or None and an `error_message`."""

    header: Any
    frame: Any = None
    error_message: str = "the video packet cannot be decoded without a preceding key frame"

    def to_array(self, grey: bool) -> np.ndarray:
        """Convert the frame to a uint8 image: greyscale if `grey` is set, otherwise BGR."""
        if self.frame is None:
            raise InputError(self.error_message)
        return self.frame.to_ndarray(format="gray" if grey else "bgr24")


class VideoDecoder:
    """A decoder that requires all packets of one topic in order. It emits one result per packet."""

    def __init__(self) -> None:
        self._decoder_name = ""
        self._codec: Any = None
        self._pts_counter = itertools.count()
        self._pending_headers: dict[int, Any] = {}  # by pts, for packets buffered in the codec

    def decode(self, message: Any) -> list[DecodedFrame]:
        """Decode the packet in `message`, and return the frames that it completes."""
        import av  # imported lazily: most cameras do not publish video

        header, decoder_name, results = get_header(message), _find_decoder_name(message), []
        if not decoder_name:
            error_message = f"the codec {get_format(message)!r} is not H.264, H.265, AV1 or VP9"
            return [DecodedFrame(header, error_message=error_message)]
        if not len(message.data):  # the codec interprets an empty packet as the end of the stream
            return [DecodedFrame(header, error_message="the video packet is empty")]
        if decoder_name != self._decoder_name:
            results, self._decoder_name = self.flush(), decoder_name
            self._codec = av.CodecContext.create(decoder_name, "r")
            self._codec.thread_count = 1  # additional threads delay the output
            self._codec.options = {
                "err_detect": "explode",  # raise an error instead of concealing corruption
                "max_pixels": str(MAX_PIXELS),
            }
        packet = av.Packet(memoryview(message.data).tobytes())
        packet.pts = next(self._pts_counter)
        self._pending_headers[packet.pts] = header
        try:
            results += self._assign_headers(self._codec.decode(packet))
        except av.FFmpegError:
            self._pending_headers.pop(packet.pts)
            results += self._drain_codec()
            error_message = "the video packet is corrupt, or has no preceding key frame"
            return [*results, DecodedFrame(header, error_message=error_message)]
        return results + self._expire_packets(before_pts=packet.pts - _MAX_DELAY_PACKETS)

    def flush(self) -> list[DecodedFrame]:
        """Return the frames that are still buffered in the codec."""
        return self._drain_codec() if self._codec else []

    def _drain_codec(self) -> list[DecodedFrame]:
        """Return the buffered frames. The codec then emits nothing until the next key frame."""
        import av

        try:
            results = self._assign_headers(self._codec.decode(None))
        except av.FFmpegError:
            results = []
        self._codec.flush_buffers()
        return results + self._expire_packets(before_pts=next(self._pts_counter))

    def _assign_headers(self, frames: list[Any]) -> list[DecodedFrame]:
        results, pending = [], self._pending_headers
        for frame in frames:
            if frame.pts not in pending:
                continue
            if frame.key_frame or not self._codec.has_b_frames:
                results += self._expire_packets(before_pts=frame.pts)
                header_pts = frame.pts
            else:
                # With B-frames, encoders stamp packets in either decoding or presentation order.
                # In both cases, the next output frame has the earliest pending timestamp.
                header_pts = min(pending, key=lambda pts: to_nanoseconds(pending[pts].stamp))
            header, pending[header_pts] = pending[header_pts], pending[frame.pts]
            del pending[frame.pts]
            results.append(DecodedFrame(header, None if frame.is_corrupt else frame))
        return results

    def _expire_packets(self, before_pts: int) -> list[DecodedFrame]:
        """Remove the pending packets with a pts below `before_pts`, and return them as failures."""
        expired = [pts for pts in self._pending_headers if pts < before_pts]
        return [DecodedFrame(self._pending_headers.pop(pts)) for pts in expired]
