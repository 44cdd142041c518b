"""Loop closures and focus fusion on recordings, without ROS."""

import pkgutil
import sys
from collections.abc import Collection

import typer

from siamese_ros.cli.running import run_app
from siamese_ros.memory import configure_allocator

# The entry point of every subcommand, relative to `siamese_ros.cli`, and its short help.
COMMANDS = {
    "loops": ("loops:detect_loops", "Detect loops in a recording, and correct its odometry."),
    "fuse": ("fuse:fuse_inputs", "Fuse multi-focus images into one all-in-focus image."),
    "score-fusion": ("score_fusion:score_fusion", "Print the quality metrics of a fused image."),
    "build-engines": ("build_engines:build_engines", "Build TensorRT engines for this GPU."),
    "bench": ("bench:benchmark_backends", "Time the matcher and the fuser on each back end."),
    "map": ("maps:app", "Inspect, merge, prune, export or repair saved maps."),
}


def build_app(arguments: Collection[str]) -> typer.Typer:
    """Build the application, importing only the subcommands that are named in `arguments`.

    Imports dominate the run time of a short command, so the remaining subcommands are stubs.
    """
    app = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True)
    for name, (entry_point, short_help) in COMMANDS.items():
        import_path = f"siamese_ros.cli.{entry_point}"
        command = pkgutil.resolve_name(import_path) if name in arguments else lambda: None
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, short_help=short_help)
        else:
            app.command(name, short_help=short_help)(command)
    return app


def main() -> None:
    """Run the `siamese-ros` command."""
    configure_allocator()
    run_app(build_app(sys.argv[1:]))
