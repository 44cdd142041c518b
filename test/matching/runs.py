from siamese_ros.evaluation.replay import replay_frames
from siamese_ros.io.frames import Frame
from siamese_ros.matching import Matcher
from siamese_ros.simulation.sequences import CAMERA


def make_frames(rendered_frames, depth=False, camera=CAMERA):
    return [
        Frame(frame.image, index * 10**8, camera, depth=frame.depth_m if depth else None)
        for index, frame in enumerate(rendered_frames)
    ]


def run_frames(frames, **settings):
    with Matcher(**settings) as matcher:
        return replay_frames(matcher, frames)


def run_rendered_frames(rendered_frames, depth=False, camera=CAMERA, **settings):
    return run_frames(make_frames(rendered_frames, depth, camera), **settings)


def get_loops_by_frame(log):
    return {entry.frame: entry.loop for entry in log.entries if entry.loop}


def process_pair(first, second, camera=CAMERA):
    """Return the result of image `second`, 0.1 s after image `first`."""
    with Matcher() as matcher:
        matcher.process(first, 0, camera)
        return matcher.process(second, 10**8, camera)
