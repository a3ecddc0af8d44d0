import fcntl
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_ext.errors import InputError
from nemo_ext.files import atomic_output, check_output
from tests.support.processes import python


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


def test_a_symbolic_link_stays_a_link(old):
    old.with_name("link").symlink_to(old)
    write(old.with_name("link"))
    assert old.read_text() == "new" and old.with_name("link").is_symlink()
    assert len(list(old.parent.iterdir())) == 2


def test_a_second_hard_link_keeps_the_old_content(old):
    old.with_name("link").hardlink_to(old)
    write(old)
    assert (old.read_text(), old.with_name("link").read_text()) == ("new", "the old content")


def test_the_next_run_removes_the_draft_of_a_killed_one_and_nothing_else(old):
    killed = "import os, sys; from nemo_ext.files import *\nwith atomic_output(sys.argv[1]): os._exit(0)"
    python("-c", killed, old)
    assert len(list(old.parent.iterdir())) == 3
    (users := old.with_name(".partial-1234abcd")).touch()
    write(old)
    assert set(old.parent.iterdir()) == {old, users}


def test_the_draft_itself_is_not_locked_since_smb_would_refuse_to_write_it(old):
    with atomic_output(old) as partial, partial.open("w") as draft:
        fcntl.flock(draft, fcntl.LOCK_EX | fcntl.LOCK_NB)
        draft.write("new")
    assert old.read_text() == "new"


def test_two_writers_of_one_path_leave_each_other_alone(old):
    with atomic_output(old) as partial, partial.open("w") as slower:
        slower.write("the last to finish")
        write(old)
        assert old.read_text() == "new"
    assert old.read_text() == "the last to finish"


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
