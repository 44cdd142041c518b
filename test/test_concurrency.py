import itertools
import os
import threading
import time

import pytest

from siamese_ros.concurrency import parallel_map, prefetch

MAP_VARIANTS = [
    lambda function, items: parallel_map(function, items),
    lambda function, items: prefetch(map(function, items)),
    lambda function, items: prefetch(parallel_map(function, items)),
]


@pytest.fixture(params=[1, 2, 16])
def core_count(request, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(request.param))
    return request.param


@pytest.mark.parametrize("map_items", MAP_VARIANTS)
def test_parallel_map_preserves_order_of_results_and_errors(map_items, core_count):
    def delay_item(index):
        time.sleep(index % 3 / 1000)
        if index == 12:
            raise ZeroDivisionError
        return index

    assert list(map_items(delay_item, range(12))) == list(range(12))
    assert list(map_items(delay_item, [])) == []
    actual = []
    with pytest.raises(ZeroDivisionError):
        actual.extend(map_items(delay_item, range(20)))
    assert actual == list(range(12))


@pytest.mark.parametrize("map_items", MAP_VARIANTS)
def test_parallel_map_bounds_lookahead_and_stops_threads_on_deletion(map_items, core_count):
    initial_threads, started_items = set(threading.enumerate()), []
    results = map_items(started_items.append, itertools.count())
    next(results)
    time.sleep(0.05)
    if core_count > 1:
        assert 1 < len(started_items) < 10
    else:
        assert started_items == [0]
    del results
    for thread in set(threading.enumerate()) - initial_threads:
        thread.join(timeout=5)
        assert not thread.is_alive()
