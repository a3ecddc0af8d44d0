"""Adds what pyproject.toml cannot express: the start-up `.pth` file, and `conf/` as package data."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

STARTUP_FILE = "nemo_ext.pth"


class BuildWithStartupFile(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            # An editable wheel ignores build_lib and takes what lies in install_lib.
            site = Path(self.get_finalized_command("install").install_lib)
        else:
            site = Path(self.build_lib)
            self.copy_tree("conf", str(site / "nemo_ext" / "conf"))
        self.mkpath(str(site))
        self.copy_file(STARTUP_FILE, str(site / STARTUP_FILE))


setup(cmdclass={"build_py": BuildWithStartupFile})
