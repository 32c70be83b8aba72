"""`simulator/run` installs the checkout, and leaves the rest of the machine alone."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import entry_points, version
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
RUN = CHECKOUT / "simulator" / "run"
LINE = version("vllm").rpartition(".")[0]

# The parts of an engine's start-up that would write files or bind CPUs.
START_UP = """
import platform
from vllm_ascend import cpu_binding, logger, profiling_config

logger._setup_file_logging()
profiling_config.generate_service_profiling_config()
platform.machine, cpu_binding.CpuAlloc = lambda: "aarch64", None
cpu_binding.bind_cpus(0)
"""


def test_the_plugin_and_its_command_are_installed() -> None:
    assert "ascend_cache" in entry_points(group="vllm.general_plugins").names
    assert shutil.which("vllm-ascend-cache")


def test_another_checkout_gets_its_own_code_and_current_metadata(tmp_path: Path) -> None:
    shutil.copytree(CHECKOUT / "simulator", tmp_path / "simulator")
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "vllm_ascend_cache").mkdir()
    (tmp_path / "vllm_ascend_cache" / "__init__.py").touch()
    (tmp_path / "other.py").write_text("import os\ndef main(): print(os.getcwd())")
    for script in ("first-name", "second-name"):
        scripts = {"console_scripts": [f"{script} = other:main"]}
        setup = f"from setuptools import setup; setup(name='other', py_modules=['other'], entry_points={scripts})"
        (tmp_path / "setup.py").write_text(setup)
        files = set(tmp_path.rglob("*"))
        command = [tmp_path / "simulator" / "run", "--line", LINE, script]
        assert subprocess.check_output(command, cwd="/", text=True) == "/\n"
        assert set(tmp_path.rglob("*")) == files


@pytest.mark.parametrize("tool", ["PYTHON", "CXX"])
def test_a_missing_tool_is_named(tool: str, tmp_path: Path) -> None:
    settings = {"SIMULATOR_HOME": str(tmp_path), "PYTHON": sys.executable, tool: "no-such-tool"}
    result = subprocess.run([RUN, "true"], env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 1
    assert "'no-such-tool' is missing" in result.stderr and tool in result.stderr


def test_vllm_ascend_writes_no_files_and_binds_no_cpus(tmp_path: Path) -> None:
    subprocess.run([sys.executable, "-c", START_UP], env=os.environ | {"HOME": str(tmp_path)}, cwd=tmp_path, check=True)
    assert list(tmp_path.iterdir()) == []
