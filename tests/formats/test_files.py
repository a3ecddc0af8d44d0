import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_ext.errors import InputError
from nemo_ext.formats.files import atomic_output, check_output


def write(path):
    with atomic_output(path) as partial:
        partial.write_text("new")


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").write_text("the old content")
    return tmp_path / "old"


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_a_file_keeps_its_mode_and_is_private_meanwhile(old, mode):
    old.chmod(mode)
    os.utime(old, (0, 0))
    with atomic_output(old) as partial:
        partial.write_text("new")
        assert stat.S_IMODE(partial.stat().st_mode) == 0o600
    assert (old.read_text(), stat.S_IMODE(old.stat().st_mode)) == ("new", mode) and old.stat().st_mtime > 0


def test_a_new_file_has_the_usual_mode(old):
    write(old.with_name("new"))
    assert old.with_name("new").stat().st_mode == old.stat().st_mode


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_keeps_its_owner(old):
    os.chown(old, 1234, 4321)
    write(old)
    assert (old.stat().st_uid, old.stat().st_gid) == (1234, 4321)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anything")
def test_a_read_only_file_is_refused(old):
    old.chmod(0o444)
    with pytest.raises(InputError, match="read-only"):
        write(old)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_stays_a_link(old, link):
    link(old, old.with_name("link"))
    write(old.with_name("link"))
    assert old.read_text() == "new" and old.samefile(old.with_name("link"))
    assert len(list(old.parent.iterdir())) == 2


def test_a_link_to_nothing_gains_its_file_and_a_loop_is_refused(tmp_path):
    (tmp_path / "link").symlink_to("file")
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_text() == "new"
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(InputError, match="loop"):
        check_output(tmp_path / "loop")


def test_a_pipe_stays_a_pipe_and_gets_the_content(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit((tmp_path / "pipe").read_text)
        write(tmp_path / "pipe")
    assert received.result() == "new" and (tmp_path / "pipe").is_fifo()
