import pytest

from siamese_ros.errors import InputError
from siamese_ros.files import create_path_atomically, replace_path_atomically


def get_mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_replace_path_atomically_stages_privately_and_preserves_mode(tmp_path, mode):
    path = tmp_path / "report.html"
    path.touch()
    path.chmod(mode)
    with replace_path_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert get_mode(temporary_path.parent) == 0o700
    assert (path.read_text(), get_mode(path), list(tmp_path.iterdir())) == ("new", mode, [path])


@pytest.mark.parametrize("method_name", ["touch", "mkdir"])
def test_create_path_atomically_never_overwrites(tmp_path, method_name):
    with create_path_atomically(path := tmp_path / "new") as temporary_path:
        getattr(temporary_path, method_name)()
    assert not get_mode(path) & 0o077
    (tmp_path / "link").symlink_to("missing")
    for existing_path in (path, tmp_path / "link"):
        with pytest.raises(InputError, match="exists"), create_path_atomically(existing_path):
            pass
    contended_path = tmp_path / "contended"
    with pytest.raises(FileExistsError), create_path_atomically(contended_path) as temporary_path:
        getattr(temporary_path, method_name)()
        contended_path.write_text("concurrent write")
    assert contended_path.read_text() == "concurrent write"
    assert len(list(tmp_path.iterdir())) == 3
