"""usage: install_checkout.py CHECKOUT DIRECTORY

Writes what an editable install of CHECKOUT would add to an environment: its metadata and its scripts.
They go to a directory of their own, because checkouts share the environment. Called by `run`.
"""

import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

SCRIPT = """#!/usr/bin/env python
import sys

from {module} import {attr}

if __name__ == "__main__":
    sys.exit({attr}())
"""


def install(checkout: Path, directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    metadata, scripts = directory / "metadata", directory / "bin"
    metadata.mkdir(parents=True)
    scripts.mkdir()
    command = [sys.executable, "setup.py", "--quiet", "egg_info", "--egg-base", str(metadata)]
    result = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"simulator: {checkout / 'setup.py'} failed:\n{result.stderr}")
    (distribution,) = distributions(path=[str(metadata)])
    for entry in distribution.entry_points.select(group="console_scripts"):
        script = scripts / entry.name
        script.write_text(SCRIPT.format(module=entry.module, attr=entry.attr))
        script.chmod(0o755)
    (directory / "ready").touch()


if __name__ == "__main__":
    install(*map(Path, sys.argv[1:]))
