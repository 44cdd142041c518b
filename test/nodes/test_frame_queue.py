import threading
import time

import pytest

from siamese_ros.nodes.inputs.frame_queue import FrameQueue


@pytest.mark.parametrize(
    ("lossless", "busy_s", "expected"),
    [(False, 0, [2, 3, 4]), (False, 0.3, [4]), (True, 0.3, range(5))],
)
def test_put_drops_frames_according_to_consumer_load(lossless, busy_s, expected):
    queue = FrameQueue(lossless)
    time.sleep(busy_s)
    for index in range(5):
        queue.put(index, 100)
    items = queue.iter_items(threading.Event())
    assert [next(items) for _ in expected] == list(expected)
    assert queue.dropped_count == 5 - len(expected)


def test_iter_items_is_round_robin_under_overload():
    queue = FrameQueue(lossless=False)
    time.sleep(0.3)
    items, received = queue.iter_items(threading.Event()), []
    for index in range(6):
        for camera in "abc":
            queue.put((camera, index), 100, camera)
        received.append(next(items))
    assert received == list(zip("abcabc", range(6), strict=True))
