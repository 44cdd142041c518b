"""A DDS test harness that starts the real nodes as subprocesses and exchanges messages."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import Image

from siamese_ros.nodes.messages.standard import to_header, to_image

T = TypeVar("T")


def wait_until(condition: Callable[[], T], timeout_s: float = 20) -> T:
    """Poll `condition` and return its first truthy value, or raise `TimeoutError`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition is still false after {timeout_s} s")
        time.sleep(0.005)
    return value


def make_image_message(pixels: np.ndarray, stamp_ns: int) -> Image:
    """Create an image message with the frame id `camera`."""
    return to_image(pixels, to_header(stamp_ns, "camera"))


def read_memory_mb(pid: int) -> float:
    """Return the resident memory of process `pid`, excluding DDS shared-memory segments."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    sizes_kb = (int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssFile")))
    return sum(sizes_kb) / 1024


class ChildProcess:
    """A subprocess whose stdout and stderr are written to `log_path`."""

    def __init__(self, command: Sequence[str], log_path: Path) -> None:
        self._log_path = log_path
        # Omit the Fast DDS profile, so that the node has to apply it itself.
        environment = {k: v for k, v in os.environ.items() if not k.endswith("_PROFILES_FILE")}
        with log_path.open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=environment, start_new_session=True
            )

    @property
    def log(self) -> str:
        """The output so far."""
        return self._log_path.read_text()

    @property
    def memory_mb(self) -> float:
        """The resident memory of this process, excluding its children."""
        return read_memory_mb(self.process.pid)

    @property
    def process_group(self) -> dict[int, str]:
        """The command lines of the running members of this process group, by pid."""
        commands = {}
        for pid in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
            with suppress(OSError):
                if os.getpgid(pid) == self.process.pid:
                    commands[pid] = Path(f"/proc/{pid}/cmdline").read_text()
        return {pid: command for pid, command in commands.items() if command}

    def stop(self, signal_number: int = signal.SIGINT) -> int:
        """Send `signal_number`, and return the exit code."""
        self.process.send_signal(signal_number)
        return self.process.wait(20)


class Robot:
    """A test node that spins on a thread. The nodes that it starts share its `namespace`."""

    def __init__(self, namespace: str, log_directory: Path) -> None:
        self.namespace, self._log_directory = namespace, log_directory
        self.children: list[ChildProcess] = []
        self.node = Node("robot", namespace=namespace)
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self.node)
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._spin_executor)
        self._thread.start()
        self._diagnostics = self.record_topic(DiagnosticArray, "/diagnostics", wait=False)

    def _spin_executor(self) -> None:
        while not self._stop_event.is_set():
            self._executor.spin_once(0.05)

    def start_process(self, *command: str) -> ChildProcess:
        """Start `command` as a subprocess that `close` terminates."""
        log_path = self._log_directory / f"{len(self.children)}.log"
        self.children.append(ChildProcess(command, log_path))
        return self.children[-1]

    def start_node(
        self, name: str, script: str = "", remap: dict[str, str] | None = None, **parameters: object
    ) -> ChildProcess:
        """Start the package's node `name`, or the Python file `script` if it is given."""
        options = [arg for key, value in parameters.items() for arg in ("-p", f"{key}:={value}")]
        for source, target in {"__ns": self.namespace, **(remap or {})}.items():
            options += ["-r", f"{source}:={target}"]
        program = [script] if script else ["-m", f"siamese_ros.nodes.{name}"]
        return self.start_process(sys.executable, *program, "--ros-args", *options)

    def record_topic(self, message_type: type, topic: str, wait: bool = True) -> list:
        """Return a list that accumulates messages on `topic`. If `wait`, wait for a publisher."""
        messages: list = []
        subscription = self.node.create_subscription(message_type, topic, messages.append, 500)
        if wait:
            wait_until(lambda: self.node.count_publishers(subscription.topic_name))
        return messages

    def connect_publisher(
        self, topic: str = "image", message_type: type = Image, reliable: bool = True, **qos: Any
    ) -> Any:
        """Create a publisher on `topic`, and return it once it has a subscriber."""
        policy = ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT
        publisher = self.node.create_publisher(
            message_type, topic, QoSProfile(depth=300, reliability=policy, **qos)
        )
        wait_until(publisher.get_subscription_count)
        time.sleep(0.3)  # for the subscriber to discover the publisher
        return publisher

    def get_status_history(self, name: str) -> list[dict[str, str]]:
        """Return all diagnostic statuses of node `name`, as their values plus `message`."""
        return [
            {"message": status.message, **{value.key: value.value for value in status.values}}
            for array in self._diagnostics
            for status in array.status
            if status.name == f"{self.namespace}/{name}"
        ]

    def get_status(self, name: str) -> dict[str, str]:
        """Return the latest diagnostic status of node `name`."""
        return (self.get_status_history(name) or [{"message": ""}])[-1]

    def close(self) -> None:
        """Terminate the subprocesses, and destroy the test node."""
        for child in self.children:
            if child.process.poll() is None:
                os.killpg(child.process.pid, signal.SIGTERM)
                child.process.wait(20)
        self._stop_event.set()
        self._thread.join()
        self.node.destroy_node()
