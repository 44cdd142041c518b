"""The `mask` setting: one image for all cameras, or one for each `frame_id`."""

import zlib
from pathlib import Path

import numpy as np

from siamese_ros.arrays import resize_image
from siamese_ros.errors import InputError
from siamese_ros.io.images.decoding import read_image
from siamese_ros.mapping.features import INPUT_SIZE

_MIN_VISIBLE_FRACTION = 0.05


class CameraMasks:
    """The masks of `setting`, which is a path or `FRAME_ID=PATH` entries separated by commas.

    `id` identifies their content, since features are comparable only under the same masks.
    """

    def __init__(self, setting: str) -> None:
        self._masks: dict[str | None, np.ndarray] = {}  # the key None is for all cameras
        if "=" in setting and not Path(setting).expanduser().is_file():
            for entry in setting.split(","):
                frame_id, separator, path = entry.partition("=")
                if not separator or frame_id.strip() in self._masks:
                    raise InputError(
                        f"mask has the entry {entry!r}; expected one FRAME_ID=PATH for each camera"
                    )
                self._masks[frame_id.strip()] = _read_mask(path.strip())
        elif setting:
            self._masks[None] = _read_mask(setting)
        self.id = "".join(
            f"-{frame_id or ''}{zlib.crc32(self._masks[frame_id].tobytes()):08x}"
            for frame_id in sorted(self._masks, key=str)
        )

    def get_mask(self, frame_id: str) -> np.ndarray | None:
        """Return the mask of `frame_id` at `INPUT_SIZE`, which is 1 where the scene is visible."""
        return self._masks.get(frame_id, self._masks.get(None))


def _read_mask(path: str) -> np.ndarray:
    image = read_image(Path(path).expanduser(), grey=True)
    mask = (resize_image(image.astype(np.float32), INPUT_SIZE) > image.max() / 2).astype(np.uint8)
    if mask.mean() < _MIN_VISIBLE_FRACTION:
        raise InputError(
            f"the mask {path} leaves {mask.mean():.1%} of the image visible; expected at least "
            f"{_MIN_VISIBLE_FRACTION:.0%} (white means visible)"
        )
    return mask
