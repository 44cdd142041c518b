"""Measure the nodes over DDS: latency against a minimal relay, start-up time and soak tests."""

import array
import itertools
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

import cv2
import rclpy
import typer
from geometry_msgs.msg import PoseWithCovariance
from nav_msgs.msg import Odometry
from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image
from tf2_msgs.msg import TFMessage

from benchmarks.figures import format_status, print_table
from siamese_ros.cli.options import parse_size
from siamese_ros.cli.running import run_app
from siamese_ros.evaluation.timing import Timing, time_calls
from siamese_ros.fusion import Fuser
from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL
from siamese_ros.io.images.decoding import decode_message
from siamese_ros.localisation import Localiser
from siamese_ros.localisation.transform_buffer import parse_odometry
from siamese_ros.matching import Matcher
from siamese_ros.msg import Similarity
from siamese_ros.nodes.messages.poses import to_pose, to_transform
from siamese_ros.nodes.messages.standard import to_header
from siamese_ros.nodes.runtime.dds import apply_large_image_profile, isolate_ros_domain
from siamese_ros.simulation.degradations import misalign_image
from siamese_ros.simulation.odometry import compute_body_poses
from siamese_ros.simulation.rigs import Rig
from siamese_ros.simulation.sequences import make_block_sequence
from test.robot import ChildProcess, Robot, make_image_message, read_memory_mb, wait_until

InputMessages = list[dict[str, Any]]  # per frame, a mapping from topic to message

_OUTPUT_TOPICS = {
    "matcher": (Similarity, "similarity"),
    "localiser": (Similarity, "similarity"),
    "fusion": (Image, "fused/image"),
}
# Node name, image size, and whether the images are JPEG-compressed.
_LATENCY_CASES = (
    ("matcher", (640, 480), False),
    ("matcher", (1920, 1080), False),
    ("matcher", (1920, 1080), True),
    ("localiser", (640, 480), False),
    ("localiser", (1920, 1080), False),
    ("fusion", (640, 400), False),
    ("fusion", (1280, 720), False),
)
_LAP_FRAME_COUNT = 177
_CAMERA_FRAME_ID = "camera"
_NAMESPACES = (f"/bench_{index}" for index in itertools.count())

app = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True)


def _render_inputs(name: str, size: tuple[int, int], compressed: bool = False) -> InputMessages:
    """Return the inputs of node `name`: one rendered lap, or misaligned pairs from a moving rig."""
    if name == "fusion":
        inputs = []
        for index in range(0, 38, 2):
            pair = Rig(baseline_m=0).render_frame(index)
            far = misalign_image(pair.far, 1.03, 0, (4, -2), 0.9)
            near_message, far_message = (
                make_image_message(cv2.resize(image, size), 0) for image in (pair.near, far)
            )
            inputs.append({"near/image": near_message, "far/image": far_message})
        return inputs
    lap = itertools.islice(make_block_sequence(), _LAP_FRAME_COUNT)
    images = (cv2.resize(frame.image, size) for frame in lap)
    if name == "localiser":
        poses = (
            PoseWithCovariance(pose=to_pose(pose))
            for pose in compute_body_poses(make_block_sequence().poses)
        )
        return [
            {"odom": Odometry(pose=pose), "image": make_image_message(image, 0)}
            for pose, image in zip(poses, images, strict=False)
        ]
    if compressed:
        payloads = (array.array("B", cv2.imencode(".jpg", image)[1].tobytes()) for image in images)
        return [
            {"image/compressed": CompressedImage(format="jpeg", data=data)} for data in payloads
        ]
    return [{"image": make_image_message(image, 0)} for image in images]


class NodeClient:
    """A node process, publishers of its inputs (best-effort for images), and an output counter."""

    def __init__(
        self, harness: Robot, name: str, inputs: InputMessages, use_relay: bool = False
    ) -> None:
        self.harness, self.output_count, self._output_received = harness, 0, threading.Event()
        self._inputs, self._stamps_ns = itertools.cycle(inputs), itertools.count(10**8, 10**8)
        script = str(Path(__file__).with_name("relay.py")) if use_relay else ""
        self.process: ChildProcess = harness.start_node(name, script)
        harness.node.create_subscription(*_OUTPUT_TOPICS[name], self._count_output, 10, raw=True)
        self._publishers = {
            topic: harness.node.create_publisher(
                type(message), topic, 10 if topic == "odom" else qos_profile_sensor_data
            )
            for topic, message in inputs[0].items()
        }
        if name == "localiser":
            latched_qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
            extrinsics = to_transform(
                BODY_FROM_OPTICAL, to_header(0, "base_link"), _CAMERA_FRAME_ID
            )
            tf_publisher = harness.node.create_publisher(TFMessage, "/tf_static", latched_qos)
            tf_publisher.publish(TFMessage(transforms=[extrinsics]))

    def _count_output(self, _: bytes) -> None:
        self.output_count += 1
        self._output_received.set()

    def wait_for_discovery(self) -> None:
        """Wait until DDS has matched the publishers and subscriptions of both processes."""
        publishers = self._publishers.values()
        wait_until(lambda: all(publisher.get_subscription_count() for publisher in publishers))
        time.sleep(0.5)

    def publish_frame(self) -> None:
        """Publish the messages of the next frame."""
        stamp_ns = next(self._stamps_ns)
        for topic, message in next(self._inputs).items():
            message.header = to_header(stamp_ns, "odom" if topic == "odom" else _CAMERA_FRAME_ID)
            self._publishers[topic].publish(message)

    def run_round_trip(self, timeout_s: float = 5) -> bool:
        """Publish the next frame, and return True if an output arrives within `timeout_s`."""
        self._output_received.clear()
        self.publish_frame()
        return self._output_received.wait(timeout_s)


@contextmanager
def _start_client(
    name: str, inputs: InputMessages, use_relay: bool = False
) -> Iterator[NodeClient]:
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Robot(next(_NAMESPACES), Path(directory))) as harness,
    ):
        yield NodeClient(harness, name, inputs, use_relay)


def _make_library_call(name: str, inputs: InputMessages) -> Callable[[], object]:
    """Return a function that decodes the next frame of `inputs` and processes it without ROS."""
    messages = (list(frame.values()) for frame in itertools.cycle(inputs))
    stamps_ns = itertools.count(0, 10**8)
    if name == "fusion":
        fuser = Fuser()
        pairs = ((decode_message(near), decode_message(far)) for near, far in messages)
        return lambda: fuser.fuse(*next(pairs))
    if name == "localiser":
        localiser = Localiser()
        arguments = (
            (decode_message(image, grey=True), next(stamps_ns), parse_odometry(odometry).pose)
            for odometry, image in messages
        )
        return lambda: localiser.process(*next(arguments))
    matcher = Matcher()
    return lambda: matcher.process(decode_message(next(messages)[0], grey=True), next(stamps_ns))


def _time_interleaved_calls(*functions: Callable[[], object]) -> list[Timing]:
    """Time `functions` alternately, so that they run under the same system load.

    A sleep before every call emulates the frame interval, because a warm core is faster.
    """
    samples_s: list[list[float]] = [[] for _ in functions]
    for _ in range(_LAP_FRAME_COUNT):
        for function, times_s in zip(functions, samples_s, strict=True):
            time.sleep(0.02)
            times_s.append(time_calls(function, [()]).mean_ms / 1000)
    return [Timing.from_durations(times_s[1:]) for times_s in samples_s]


@app.command("latency")
def measure_latency(
    only: Annotated[str, typer.Argument(help="matcher, localiser or fusion.")] = "",
) -> None:
    """Measure the latency from image publication to result, and the time to the first result."""
    cases, rows = [case for case in _LATENCY_CASES if only in ("", case[0])], []
    for name, size, compressed in cases:
        inputs = _render_inputs(name, size, compressed)
        with (
            _start_client(name, inputs, use_relay=True) as relay_client,
            _start_client(name, inputs) as client,
        ):
            relay_client.wait_for_discovery()
            client.wait_for_discovery()
            library, relay, node = _time_interleaved_calls(
                _make_library_call(name, inputs), relay_client.run_round_trip, client.run_round_trip
            )
            memory = " + ".join(
                f"{read_memory_mb(pid):.0f}" for pid in client.process.process_group
            )
        overhead_ms = node.median_ms - library.median_ms - relay.median_ms
        times_ms = library.median_ms, relay.median_ms, node.median_ms, node.p99_ms, overhead_ms
        label = f"{name}, {size[0]}x{size[1]}{' JPEG' if compressed else ''}"
        status = format_status(overhead_ms <= 1 and node.p99_ms <= 3 * node.median_ms)
        rows.append([label, *(f"{time_ms:.2f}" for time_ms in times_ms), status, memory])
    header = ["Node", "Library", "Relay", "Node", "99% (3x)", "Overhead (1)", "", "MB after a lap"]
    print_table("Latency, median ms", header, rows)

    rows = []
    for name, size, compressed in cases:
        if compressed:
            continue
        inputs, start_s = _render_inputs(name, size), time.monotonic()
        with _start_client(name, inputs) as client:
            while not client.run_round_trip(timeout_s=0.03):
                pass
            elapsed_s, used_mb = time.monotonic() - start_s, client.process.memory_mb
        status = format_status(elapsed_s <= 1 and used_mb <= 200)
        rows.append([f"{name}, {size[0]}x{size[1]}", f"{elapsed_s:.2f}", f"{used_mb:.0f}", status])
    print_table("Start-up", ["Node", "First result, s (1)", "Memory, MB (200)", ""], rows)


@app.command("live")
def run_soak_test(
    name: Annotated[str, typer.Argument(help="matcher, localiser or fusion.")],
    size: str = "1920x1080",
    rate: Annotated[
        float, typer.Option(help="Frame rate in Hz. 0 publishes a frame after every result.")
    ] = 30,
    frames: int = 18_000,
) -> None:
    """Publish a long stream to a node, and report its dropped frames and memory use."""
    rows = []
    with _start_client(name, _render_inputs(name, parse_size(size))) as client:
        client.wait_for_discovery()
        client.run_round_trip()
        start_s = time.monotonic()
        for sent_count in range(1, frames + 1):
            if rate:
                client.publish_frame()
                time.sleep(max(start_s + sent_count / rate - time.monotonic(), 0))
            else:
                client.run_round_trip()
            if sent_count % (frames // 10) == 0:
                diagnostics = client.harness.get_status(name)
                cells = (diagnostics.get(key, "") for key in ("dropped", "keyframes", "latency_ms"))
                elapsed_s, used_mb = time.monotonic() - start_s, client.process.memory_mb
                rows.append([str(sent_count), f"{elapsed_s:.0f}", *cells, f"{used_mb:.0f}"])
        time.sleep(1)
    title = f"{name} at {size}: {client.output_count - 1} results for {frames} frames"
    print_table(title, ["Frames", "s", "Dropped", "Keyframes", "Latency, ms", "Memory, MB"], rows)


if __name__ == "__main__":
    isolate_ros_domain()
    apply_large_image_profile()
    rclpy.init()
    run_app(app)
