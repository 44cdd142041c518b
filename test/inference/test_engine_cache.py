import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from siamese_ros import stopping
from siamese_ros.errors import BackendError
from siamese_ros.inference.engine_cache import get_cache_path, load_or_build


def load_new_plan(plan):
    if plan != b"new":
        raise BackendError("built for a different GPU")
    return plan


def test_load_or_build_cached_engine_is_reused(tmp_path):
    load_or_build(tmp_path / "a.engine", lambda: b"first", bytes)
    assert load_or_build(tmp_path / "a.engine", lambda: b"second", bytes) == b"first"


@pytest.mark.parametrize("corrupt", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"!"])
def test_load_or_build_corrupt_entry_is_rebuilt_without_loading(tmp_path, corrupt):
    path, loaded = tmp_path / "a.engine", []
    load_or_build(path, lambda: b"old plan", bytes)
    path.write_bytes(corrupt(path.read_bytes()))
    load_or_build(path, lambda: b"new", loaded.append)
    assert loaded == [b"new"]


def test_load_or_build_replaces_stale_plan_and_discards_invalid_plan(tmp_path):
    path = tmp_path / "a.engine"
    load_or_build(path, lambda: b"old", bytes)
    with pytest.raises(BackendError):
        load_or_build(path, lambda: b"bad", load_new_plan)
    assert load_or_build(path, bytes, bytes) == b"old"
    assert (
        load_or_build(path, lambda: b"new", load_new_plan)
        == load_or_build(path, bytes, bytes)
        == b"new"
    )


def test_load_or_build_unwritable_cache_returns_engine(tmp_path):
    (tmp_path / "file").touch()
    assert load_or_build(tmp_path / "file" / "a.engine", lambda: b"new", bytes) == b"new"


def load_with_slow_build(path, name):
    def build_plan():
        time.sleep(1)
        return name

    return load_or_build(path, build_plan, bytes)


def test_load_or_build_concurrent_processes_share_one_build(tmp_path):
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        assert (
            len(set(pool.map(load_with_slow_build, [tmp_path / "a.engine"] * 2, [b"a", b"b"]))) == 1
        )


def test_get_cache_path_is_unique_per_key():
    keys = [
        ("m1", "10.3", "Orin"),
        ("m2", "10.3", "Orin"),
        ("m1", "11.0", "Orin"),
        ("m1", "10.3", "A/B C"),
    ]
    paths = {get_cache_path(*key) for key in keys}
    assert len(paths) == 4
    assert len({path.parent for path in paths}) == 1


def raise_backend_error():
    raise BackendError("out of memory")


@pytest.mark.parametrize("build", [raise_backend_error, lambda: b"invalid"])
def test_load_or_build_failed_build_is_repeated_only_with_retry(tmp_path, build):
    path = tmp_path / "a.engine"
    with pytest.raises(BackendError) as first_error:
        load_or_build(path, build, load_new_plan, retry=False)
    with pytest.raises(BackendError, match=f"build-engines.*{first_error.value}"):
        load_or_build(path, lambda: b"new", load_new_plan, retry=False)
    assert load_or_build(path, lambda: b"new", load_new_plan, retry=True) == b"new"
    path.unlink()
    assert load_or_build(path, lambda: b"new", load_new_plan, retry=False) == b"new"


def test_load_or_build_cancelled_build_is_not_recorded_as_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(stopping, "requested", True)
    with pytest.raises(BackendError):
        load_or_build(tmp_path / "a.engine", raise_backend_error, bytes, retry=False)
    assert load_or_build(tmp_path / "a.engine", lambda: b"new", bytes, retry=False) == b"new"


def test_load_or_build_transient_load_failure_preserves_entry(tmp_path):
    path = tmp_path / "a.engine"
    load_or_build(path, lambda: b"good", bytes)
    with pytest.raises(BackendError):
        load_or_build(path, lambda: b"new", lambda _: raise_backend_error(), retry=False)
    assert load_or_build(path, raise_backend_error, bytes, retry=False) == b"good"
