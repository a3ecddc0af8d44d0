"""Whatever is in the kernel cache, the right code runs, and the next process finds it there."""

import resource
import shutil

import numba
import numpy as np
import pytest

from nemo_ext.ops.numba_tools import SUFFIX, kernel
from tests.support.processes import ROOT, python


def double_first(values):
    return 2 * values[0]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def is_loaded(dtype=np.float32):
    """Run the kernel as a new process would, and say whether it came from the cache."""
    compiled = kernel(double_first)
    assert compiled(np.array([21], dtype)) == 42
    return bool(compiled.stats.cache_hits)


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "a zeroed page": lambda content: content[:512] + bytes(4096) + content[512 + 4096 :],
    "one flipped bit": lambda content: content[:900] + bytes([content[900] ^ 1]) + content[901:],
    "appended to": lambda content: content + b"\n",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    assert not is_loaded()
    (entry,) = entries(cache)
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert [is_loaded(), is_loaded()] == [False, True]


def test_code_for_another_dtype_is_never_run(cache):
    assert not is_loaded(np.float32) and not is_loaded(np.int16)
    assert is_loaded(np.float32) and is_loaded(np.int16)
    first, second = entries(cache)
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    assert not is_loaded(np.float32) and not is_loaded(np.int16)


def test_a_write_that_fails_leaves_nothing_and_costs_only_time(cache):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        was_loaded = is_loaded()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not was_loaded and entries(cache) == []
    assert [is_loaded(), is_loaded()] == [False, True]


def test_a_folder_in_the_place_of_an_entry_costs_only_time(cache):
    is_loaded()
    (entry,) = entries(cache)
    entry.unlink()
    entry.mkdir()
    assert not is_loaded() and entries(cache) == []


TOY_OP = """
from nemo_ext.ops.numba_tools import kernel
from nemo_ext.ops.simd import LANES

@kernel
def lanes():
    return LANES

print(lanes(), len(lanes.stats.cache_hits))
"""


@pytest.mark.slow
def test_unlike_cpus_share_a_folder_and_an_edit_to_an_imported_file_recompiles(tmp_path):
    shutil.copytree(ROOT / "nemo_ext", tmp_path / "nemo_ext", ignore=shutil.ignore_patterns("__pycache__"))
    toy = tmp_path / "nemo_ext" / "ops" / "toy"
    toy.mkdir()
    (toy / "cpu.py").write_text(TOY_OP)

    def lanes_and_hits(**environment):
        environment |= {"NUMBA_CACHE_DIR": None, "PYTHONPATH": tmp_path}
        return python("-m", "nemo_ext.ops.toy.cpu", cwd=tmp_path, env=environment).stdout.split()

    lanes, hits = lanes_and_hits()
    assert hits == "0"
    assert lanes_and_hits(NUMBA_CPU_NAME="generic") == ["8", "0"]
    assert lanes_and_hits() == [lanes, "1"]
    simd = toy.parent / "simd.py"
    simd.write_text(simd.read_text() + "LANES = 4\n")
    assert lanes_and_hits() == ["4", "0"]
    assert len(list(toy.rglob(f"*{SUFFIX}"))) == 2


TEAM_KERNELS = """
import sys
import numpy as np
from nemo_ext.ops.numba_tools import run_on_threads, team_kernel

@team_kernel
def write_one(result):
    result[0] = 1

@team_kernel
def write_two(result):
    result[0] = 2

for name in sys.argv[1:]:
    team, result = globals()[name], np.zeros(1, np.int64)
    run_on_threads(team, (result,), 2)
    print(f"{result[0]},{len(team.stats.cache_hits)}")
"""


@pytest.mark.slow
def test_team_kernels_that_separate_processes_cached_each_run_their_own_code(tmp_path):
    script = tmp_path / "teams.py"
    script.write_text(TEAM_KERNELS)

    def results_and_hits(*names):
        return python(script, *names, env={"NUMBA_CACHE_DIR": tmp_path}).stdout.split()

    assert results_and_hits("write_one") == ["1,0"]
    assert results_and_hits("write_two") == ["2,0"]
    assert results_and_hits("write_one", "write_two") == ["1,1", "2,1"]
