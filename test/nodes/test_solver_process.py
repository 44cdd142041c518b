import os
import signal
import sys
import time

from siamese_ros.nodes.runtime.solver_process import SolverProcess
from test.robot import wait_until

PARENT_SCRIPT = """
import os, signal, time
from siamese_ros.nodes.runtime.solver_process import SolverProcess
signal.signal(signal.SIGINT, lambda *_: None)
solver = SolverProcess()
job = solver.submit(os.getpid)
os.killpg(0, signal.SIGINT)
print("solved in", job.result(), flush=True)
time.sleep(60)
"""


def test_solver_process_ignores_sigint_and_exits_with_parent(robot):
    node = robot.start_process(sys.executable, "-c", PARENT_SCRIPT)
    wait_until(lambda: "solved in" in node.log)
    assert len(node.process_group) > 1
    node.stop(signal.SIGKILL)
    wait_until(lambda: not node.process_group)


def test_submit_restarts_killed_process():
    with SolverProcess() as solver:
        first_pid = solver.submit(os.getpid).result()
        job = solver.submit(time.sleep, 60)
        os.kill(first_pid, signal.SIGKILL)
        assert job.exception()
        assert solver.submit(os.getpid).result() not in (first_pid, os.getpid())
