import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*args, cwd=ROOT, env=None, check=True, executable=sys.executable, timeout=280):
    """Run a fresh interpreter. A None in `env` removes that variable."""
    environment = {name: str(value) for name, value in (os.environ | (env or {})).items() if value is not None}
    command = [str(executable), *map(str, args)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, encoding="utf-8", timeout=timeout)
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done
