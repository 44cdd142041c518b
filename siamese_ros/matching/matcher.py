"""The matcher, which validates each image and dispatches it to its camera's stream."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from siamese_ros.blas import limit_blas_threads
from siamese_ros.errors import InputError
from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.rectification import RightImage
from siamese_ros.mapping.features import DeepFeatures
from siamese_ros.mapping.keyframe_database import KeyframeDatabase
from siamese_ros.mapping.migrations import KeyframeEncoder
from siamese_ros.mapping.storage import KeyframeStore
from siamese_ros.matching.background_executor import BackgroundExecutor
from siamese_ros.matching.feature_extractor import Encoder
from siamese_ros.matching.keyframe_insertion import KeyframePolicy
from siamese_ros.matching.keypoint_extractor import KeypointExtractor
from siamese_ros.matching.masks import CameraMasks
from siamese_ros.matching.pair_classifier import LikelihoodModel
from siamese_ros.matching.query_image import add_depth, add_right_image, prepare_image
from siamese_ros.matching.results import LoopClosure, Result, Similarity
from siamese_ros.matching.settings import MatcherSettings
from siamese_ros.matching.similarity import Correlator
from siamese_ros.matching.stream import SharedResources, Stream

MAX_CAMERAS = 8
MAX_QUERY_COUNT = 50


class Matcher:
    """The pipeline for one or more cameras on one map. Keyword arguments are `MatcherSettings`.

    With a `map_path`, call `close` or use a `with` block, to release the file.
    `likelihood` replaces the bundled likelihood model. `run` is the id of the current session.
    """

    # The methods that `siamese-ros bench` times.
    STAGES: ClassVar = {
        "early exit": "encoder.encode_shallow",
        "final exit": "encoder.encode_deep",
        "keypoints": "keypoint_extractor.extract_keypoints",
        "similarity": "stream.compute_similarity",
        "motion": "stream.motion_estimator.estimate_motion",
        "keyframe selection": "stream.selector.classify_frame",
        "loop detection": "stream.detector.update_tracks",
        "closures and poses": "stream.closure_buffer.add_frame",
        "store keyframe": "map.add_keyframe",
    }

    def __init__(self, *, likelihood: LikelihoodModel | None = None, **options: Any) -> None:
        self.settings = settings = MatcherSettings(**options)
        self.encoder = encoder = Encoder(settings)
        self.keypoint_extractor = extractor = KeypointExtractor(encoder.keypoint_engine)
        self._masks = masks = CameraMasks(settings.mask)
        keyframe_encoder = KeyframeEncoder(
            id=encoder.model_id + masks.id,
            encode_image=lambda grey, frame_id: encoder.encode_image(
                grey, masks.get_mask(frame_id)
            ),
            extract_keypoints=lambda grey, frame_id: extractor.extract_keypoints(
                grey, masks.get_mask(frame_id)
            ),
        )
        path = Path(settings.map_path).expanduser() if settings.map_path else None
        self.map = KeyframeDatabase(KeyframeStore(path, settings.read_only, keyframe_encoder))
        self._resources = SharedResources(
            encoder=encoder,
            keypoint_extractor=extractor,
            correlator=Correlator(encoder.model),
            likelihood=likelihood or LikelihoodModel.load(),
            database=self.map,
            revisit_ids=itertools.count(),
            executor=BackgroundExecutor(),
        )
        self._start_session(self.map.store.begin_session())

    def _start_session(self, session_id: int) -> None:
        self.run, self._first_keyframe_id = session_id, self.map.next_id
        self._frame_indices = itertools.count()
        self._streams: dict[str, Stream] = {}
        self.stream = self._create_stream("")  # the stream of the latest image

    def _create_stream(self, frame_id: str) -> Stream:
        policy = KeyframePolicy(self.map, self.settings, self.run, len(self._streams))
        mask = self._masks.get_mask(frame_id)
        return Stream(self._resources, policy, self._first_keyframe_id, mask)

    def _get_stream(self, frame_id: str) -> Stream:
        """Return the stream of `frame_id`, which is not registered yet if it is new."""
        if frame_id in self._streams:
            return self._streams[frame_id]
        if not self._streams and self._masks.get_mask(frame_id) is self._masks.get_mask(""):
            return self.stream
        return self._create_stream(frame_id)

    @limit_blas_threads
    def process(
        self,
        image: np.ndarray,
        stamp_ns: int,
        camera: Camera | None = None,
        depth: np.ndarray | None = None,
        *,
        frame_id: str = "",
        right_image: np.ndarray | RightImage | None = None,
        baseline_m: float | None = None,
    ) -> Result:
        """Process the next `image`: grey or BGR, 8 or 16 bits. Invalid input changes no state.

        `depth` is registered to `image`: uint16 in `depth_unit_m` or float metres, with 0 or NaN
        for missing values. `right_image` is the other image of a rectified stereo pair, taken
        `baseline_m` to the right, or a `RightImage` with its calibration.
        Each `frame_id` identifies a separate camera.
        """
        query = prepare_image(image, camera)
        size = image.shape[1], image.shape[0]
        if depth is not None:
            query = add_depth(query, size, depth, self.settings.depth_unit_m)
        if right_image is not None:
            query = add_right_image(query, size, right_image, baseline_m)
        stamp_ns = _validate_stamp(stamp_ns)
        if frame_id not in self._streams and len(self._streams) == MAX_CAMERAS:
            raise InputError(
                f"frame_id {frame_id!r} would be camera {MAX_CAMERAS + 1}; the limit is "
                f"{MAX_CAMERAS}, and the others are {', '.join(map(repr, self._streams))}. "
                "Each camera needs one constant frame_id"
            )
        stream = self._get_stream(frame_id)
        stream.stereo_monitor.check_images(query.grey, query.right_grey)
        self.stream = self._streams[frame_id] = stream
        frame = next(self._frame_indices)
        return stream.process(
            replace(query, frame=frame, stamp_ns=stamp_ns, frame_id=frame_id), size[0]
        )

    @limit_blas_threads
    def query(
        self, image: np.ndarray, camera: Camera | None = None, count: int = 5, *, frame_id: str = ""
    ) -> list[LoopClosure]:
        """Return up to `count` candidates for `image` among all keyframes, the best first.

        No sequence has confirmed them, so each needs verification. Neither the map nor any stream
        changes. Their `query_frame` and `revisit_id` are -1.
        """
        if not isinstance(count, int | np.integer) or not 1 <= count <= MAX_QUERY_COUNT:
            raise InputError(f"count is {count!r}; expected an integer from 1 to {MAX_QUERY_COUNT}")
        query = replace(prepare_image(image, camera), frame_id=frame_id)
        return self._get_stream(frame_id).query_map(query, int(count))

    def skip_frame(self) -> int:
        """Consume and return the next frame index, for an image that could not be read."""
        return next(self._frame_indices)

    def encode_image(self, image: np.ndarray) -> DeepFeatures:
        """Return the patches and descriptor of `image`, without changing the stream or the map."""
        return self.encoder.encode_image(prepare_image(image).grey, self._masks.get_mask(""))

    @limit_blas_threads
    def compute_similarity(self, query: DeepFeatures, reference: DeepFeatures) -> Similarity:
        """Return the similarity of two encoded images."""
        cosines = query.shallow.patches @ reference.shallow.patches.T
        return self.stream.compute_similarity(query.shallow, cosines)

    def reset(self) -> None:
        """Start a session with an empty map, unless it is read-only. The map file loses no data."""
        session_id = self.map.store.begin_session()
        if not self.settings.read_only:
            self.map.clear()
        self._start_session(session_id)

    def close(self) -> None:
        """Flush pending writes and release the map file."""
        self.map.store.close()

    def __enter__(self) -> "Matcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _validate_stamp(stamp_ns: int) -> int:
    if not isinstance(stamp_ns, int | np.integer) or abs(int(stamp_ns)) >= 2**63:
        raise InputError(f"stamp_ns is {stamp_ns!r}; expected 64-bit integer nanoseconds")
    return int(stamp_ns)
