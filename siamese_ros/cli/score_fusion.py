"""`siamese-ros score-fusion`."""

import json
from dataclasses import asdict
from pathlib import Path

from siamese_ros.evaluation import fusion_metrics
from siamese_ros.io.images.photos import read_photo


def score_fusion(first: Path, second: Path, fused: Path) -> None:
    """Print Q_NMI, Q_AB/F, Q_Y and Q_CB of a fused image, as JSON."""
    images = (read_photo(path).image for path in (first, second, fused))
    score = fusion_metrics.score_fusion(*images)
    print(json.dumps(asdict(score), indent=2))
