"""Generate parameters.md from the settings classes: python docs/generate_parameters.py"""

import itertools
import json
from dataclasses import fields
from pathlib import Path

from siamese_ros.evaluation.ground_truth import ScoringSettings
from siamese_ros.fusion import FuserSettings
from siamese_ros.fusion.synchroniser import PairingSettings
from siamese_ros.localisation.rtabmap_linker import RtabmapSettings
from siamese_ros.matching import MatcherSettings
from siamese_ros.nodes.settings import (
    CameraSettings,
    InputSettings,
    LocaliserSettings,
    PlayerSettings,
)

PAGE_PATH = Path(__file__).with_name("parameters.md")
_INTRODUCTION = """# Parameters

Nodes read their parameters once, at start. To set them, copy the node's file from `config/`, and
give the copy to its launch file as `params_file`. The library's settings are also keyword arguments
of `Matcher`, `Localiser` and `Fuser`. They are options of `siamese-ros` too, with dashes for
underscores, except that `map_path` is `--map`. `docs/generate_parameters.py` writes this page.
"""
_SECTIONS: dict[str, list[type]] = {
    "Matcher: library and node": [MatcherSettings],
    "Matcher: node only": [InputSettings, CameraSettings],
    "Localiser node, beside all of the matcher's": [LocaliserSettings],
    "RTAB-Map adapter": [RtabmapSettings],
    "Fusion: library and node": [FuserSettings],
    "Fusion: node and `siamese-ros fuse`": [PairingSettings],
    "Fusion: node only": [InputSettings],
    "Player": [PlayerSettings],
    "Scoring: `siamese-ros loops`": [ScoringSettings],
}


def render_page() -> str:
    """Return the Markdown source of parameters.md."""
    lines = [_INTRODUCTION]
    for title, settings_classes in _SECTIONS.items():
        lines += [f"## {title}\n", "| Name | Default | Values | Meaning |", "|---|---|---|---|"]
        for field in itertools.chain.from_iterable(map(fields, settings_classes)):
            bounds, choices = field.metadata["bounds"], field.metadata["choices"]
            values = "{:g} to {:g}".format(*bounds) if bounds else ", ".join(choices)
            description = field.metadata["description"]
            lines.append(
                f"| `{field.name}` | `{json.dumps(field.default)}` | {values} | {description} |"
            )
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
