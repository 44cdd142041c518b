"""Measure map growth over many laps of one rendered route, with a different trajectory per lap."""

from typing import Annotated

import typer

from benchmarks.figures import print_table
from siamese_ros.cli.running import run_app
from siamese_ros.matching import Matcher
from siamese_ros.simulation import sequences

app = typer.Typer(add_completion=False)


@app.command(help=__doc__)
def main(laps: Annotated[int, typer.Option(min=1)] = 100) -> None:
    sequence = sequences.make_multi_lap_sequence(count=laps)
    reported_laps = [lap for lap in (1, 2, 3, 10, 30, laps) if lap <= laps]
    lap_by_last_frame = {len(sequence) * lap // laps - 1: lap for lap in reported_laps}
    rows, closure_count = [], 0
    with Matcher() as matcher:
        for frame in sequence:
            result = matcher.process(frame.image, frame.stamp_ns)
            closure_count += len(result.loops)
            if lap := lap_by_last_frame.get(result.frame):
                counts = lap, result.frame + 1, closure_count, len(matcher.map)
                rows.append(list(map(str, counts)))
    print_table("Laps of the block", ["Laps", "Frames", "Closures", "Keyframes"], rows)


if __name__ == "__main__":
    run_app(app)
