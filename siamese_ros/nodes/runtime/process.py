"""The life cycle of a node process: start-up, logging, signal handling and shutdown."""

import gc
import logging
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import rclpy
from rclpy.clock import Clock, ClockType
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from siamese_ros import stopping
from siamese_ros.errors import SiameseRosError
from siamese_ros.logs import set_log_handler
from siamese_ros.nodes.runtime.dds import apply_large_image_profile
from siamese_ros.nodes.runtime.signals import set_shutdown_handler

log = logging.getLogger(__name__)


class NodeProcess:
    """State shared by a node's components. `exit_stack` is unwound at shutdown, in LIFO order."""

    def __init__(self, node: Node, exit_stack: ExitStack) -> None:
        self.node, self.exit_stack = node, exit_stack
        self.stop_event = threading.Event()
        self.error: BaseException | None = None
        self._threads: list[threading.Thread] = []

    def create_steady_timer(self, period_s: float, callback: Callable[[], None]) -> None:
        """Call `callback` every `period_s`, even while simulated time is paused."""
        self.node.create_timer(period_s, callback, clock=Clock(clock_type=ClockType.STEADY_TIME))

    def add_worker(self, target: Callable[[], None]) -> None:
        """Add a thread whose exit stops the node. `target` must return once `stop_event` is set."""

        def run_target() -> None:
            try:
                target()
            except Exception as error:
                self.error = error
            finally:
                self.stop_event.set()

        self._threads.append(threading.Thread(target=run_target))

    def start_workers(self) -> None:
        """Start the worker threads. Call this after the node is fully constructed."""
        for thread in self._threads:
            thread.start()
            self.exit_stack.callback(thread.join)
        self.exit_stack.callback(self.stop_event.set)


class _RosLogHandler(logging.Handler):
    def __init__(self, logger: Any) -> None:
        super().__init__()
        self._logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        # rclpy allows only one severity per call site.
        if record.levelno >= logging.ERROR:
            self._logger.error(record.getMessage())
        elif record.levelno >= logging.WARNING:
            self._logger.warning(record.getMessage())
        else:
            self._logger.info(record.getMessage())


class _ShutdownHandler:
    """A handler that records SIGINT and SIGTERM, and raises `SystemExit` if `exit_immediately`."""

    def __init__(self) -> None:
        self.exit_immediately = False
        set_shutdown_handler(self._handle_signal)

    def _handle_signal(self, *_: object) -> None:
        is_first_signal, stopping.requested = not stopping.requested, True
        if is_first_signal and self.exit_immediately:
            sys.exit(0)


def run_node(name: str, factory: Callable[[NodeProcess], object]) -> None:
    """Spin node `name` until a signal (exit code 0) or a `SiameseRosError` (logged, code 1)."""
    transport_warning = apply_large_image_profile()
    handler = _ShutdownHandler()  # after this point, only a clean exit frees DDS shared memory
    try:
        rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
        node = Node(name)
    except Exception as error:  # rclpy's argument errors have no narrower common base class
        sys.exit(f"error: cannot start the {name}: {' '.join(str(error).split())}")
    set_log_handler(_RosLogHandler(node.get_logger()))
    if transport_warning:
        log.warning(transport_warning)
    try:
        with ExitStack() as exit_stack:
            _spin_node(NodeProcess(node, exit_stack), factory, handler)
    except SiameseRosError as error:
        # A signal during start-up cancels an engine build, which is not a failure.
        if not (handler.exit_immediately and stopping.requested):
            node.get_logger().fatal(str(error))
            sys.exit(1)
    finally:
        set_shutdown_handler(signal.SIG_IGN)
        node.destroy_node()
        rclpy.shutdown()


def _spin_node(
    process: NodeProcess, factory: Callable[[NodeProcess], object], handler: _ShutdownHandler
) -> None:
    handler.exit_immediately = True  # loading a large map is slow, and there is no unsaved state
    if not stopping.requested:
        factory(process)
    handler.exit_immediately = False
    gc.freeze()  # otherwise a full collection traverses every imported module and drops a frame
    process.start_workers()
    executor = SingleThreadedExecutor()
    executor.add_node(process.node)
    while not (stopping.requested or process.stop_event.is_set()):
        executor.spin_once(timeout_sec=0.1)
    if process.error:
        raise process.error
