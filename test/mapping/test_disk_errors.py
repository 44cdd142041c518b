"""Tests of maps on full disks and network file systems, and of files removed while open."""

import errno
import fcntl
import os
import struct
import time
from dataclasses import replace

import pytest

from siamese_ros.errors import InputError, SiameseRosError
from siamese_ros.mapping import writer
from test.mapping import maps
from test.mapping.maps import (
    add_keyframes,
    create_map,
    limit_file_size,
    make_record,
    open_database,
    verify_keyframes,
    verify_map_file,
)

SIZE_LIMITS_BYTES = [0, 5_000, 20_000, 40_000, 300_000]


@pytest.fixture(autouse=True)
def shorten_retry_interval(monkeypatch):
    monkeypatch.setattr(writer, "_RETRY_INTERVAL_S", 0.02)


@pytest.mark.parametrize("max_bytes", [*SIZE_LIMITS_BYTES, 3_000_000])
def test_temporary_writer_retains_keyframes_on_full_disk(max_bytes):
    with open_database(None) as database:
        with limit_file_size(max_bytes):
            database.store.begin_session()
            while all(add_keyframes(database, 1)):
                pass
            valid_ids = verify_keyframes(database)
            assert len(valid_ids) >= max_bytes // 20_000 - 2
            assert "cannot write the temporary map" in database.store.diagnostic_message
        assert all(add_keyframes(database, 2)) and not database.store.diagnostic_message
        assert len(verify_keyframes(database)) == len(valid_ids) + 2
        with limit_file_size(0):
            database.clear()
            assert database.store.begin_session() == 1 and not len(database)


@pytest.mark.parametrize("max_bytes", SIZE_LIMITS_BYTES)
@pytest.mark.parametrize("saved_count", [0, 5])
def test_file_writer_flushes_queue_after_space_is_freed(tmp_path, max_bytes, saved_count):
    path = create_map(tmp_path / "map.db", saved_count) if saved_count else tmp_path / "map.db"
    with limit_file_size(max_bytes), open_database(path) as database:
        session_id = database.store.begin_session()
        while all(add_keyframes(database, 1)):
            pass
        assert database.store.begin_session() == session_id + 1
        assert "cannot write the map" in database.store.diagnostic_message
        valid_ids = verify_keyframes(database)
        assert valid_ids == set(range(database.next_id))
        with limit_file_size(10**9):
            deadline = time.monotonic() + 10
            while database.store.diagnostic_message and time.monotonic() < deadline:
                time.sleep(0.01)
            assert all(add_keyframes(database, 1))
            database.store.close()
    assert len(verify_map_file(path)) == len(valid_ids) + 1


def test_close_raises_for_unsaved_keyframes(tmp_path):
    path = create_map(tmp_path / "map.db", 5)
    with (
        limit_file_size(300_000),
        pytest.raises(SiameseRosError, match="were not saved"),
        open_database(path) as database,
    ):
        add_keyframes(database, 70)
    assert verify_map_file(path) >= set(range(5))


@pytest.mark.parametrize("operation", ["create", "rebuild"])
def test_open_map_falls_back_to_temporary_map_on_full_disk(tmp_path, monkeypatch, operation):
    path, saved_count = tmp_path / "new" / "map.db", 5 if operation == "rebuild" else 0
    if saved_count:
        content = create_map(path, saved_count).read_bytes()
        path.write_bytes(maps.flip_bit(content, maps.PAGE_SIZE_BIT))

    def raise_enospc(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "mkdir", raise_enospc)
    with pytest.raises(SiameseRosError, match="were not saved"), open_database(path) as database:
        assert all(add_keyframes(database, 2))
        assert len(verify_keyframes(database)) == saved_count + 2
        assert "No space left" in database.store.diagnostic_message


def test_file_lock_with_nfs_flock_semantics(tmp_path, monkeypatch):
    whole_file_lock = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    monkeypatch.setattr(
        fcntl, "flock", lambda fd, _: fcntl.fcntl(fd, fcntl.F_OFD_SETLK, whole_file_lock)
    )
    path, link_path = create_map(tmp_path / "map.db", 3), tmp_path / "link.db"
    link_path.symlink_to(path)
    with open_database(path):
        assert len(verify_map_file(path)) == 3
        with pytest.raises(InputError, match="another matcher"), open_database(link_path):
            pass


def test_add_keyframe_after_new_map_and_wal_are_deleted(tmp_path):
    with open_database(tmp_path / "map.db") as database:
        for file_path in list(tmp_path.iterdir()):
            file_path.unlink()
        for expected_count in (70, 140):
            add_keyframes(database, 70)
            assert len(verify_keyframes(database)) == expected_count
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("event", ["deleted", "moved", "replaced", "recreated"])
def test_store_with_stale_path_warns_and_preserves_new_file(tmp_path, caplog, read_only, event):
    path, second_path = create_map(tmp_path / "map.db", 5), tmp_path / "second.db"
    expected_count = 5 if read_only else 8
    with open_database(path, read_only) as database:
        if event == "moved":
            path.rename(second_path)
        elif event == "replaced":
            create_map(second_path, 2).replace(path)
        else:
            path.unlink()
        assert "was deleted, moved or replaced" in database.store.diagnostic_message
        add_keyframes(database, 3)
        if event == "recreated":
            with open_database(path) as new_database:
                new_database.add_keyframe(
                    replace(make_record(20), keyframe=make_record(0).keyframe)
                )
                while new_database.store._get_pending_record(0):
                    pass
                assert len(verify_keyframes(database)) == expected_count
                database.store.close()
                add_keyframes(new_database, 1)
        else:
            assert len(verify_keyframes(database)) == expected_count
    assert "was deleted" in caplog.text
    counts_by_file = {}
    for file_path in list(tmp_path.iterdir()):
        with open_database(file_path, read_only=True) as database:
            counts_by_file[file_path.name] = len(database)
            assert not database.store.diagnostic_message
    expected_by_event = {"deleted": {}, "moved": {"second.db": expected_count}}
    assert counts_by_file == expected_by_event.get(event, {"map.db": 2})


def test_open_map_creates_private_files_and_preserves_permissions(tmp_path):
    for mode in (0o600, 0o664):
        with open_database(path := tmp_path / "map.db") as database:
            add_keyframes(database, 1)
            assert [entry.stat().st_mode & 0o777 for entry in tmp_path.iterdir()] == [mode] * 3
        path.chmod(0o664)
