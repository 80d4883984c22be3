"""scripts/add_release.py, on a copy of the table of releases."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .support import packages
from .support.cli import plain_environment

ROOT = Path(__file__).parents[1]
TABLE = ROOT / "build_recipes/releases.toml"
RANGES = TABLE.with_name("bindings.toml")


def add_release(version, table, environment):
    command = [sys.executable, "-m", "scripts.add_release", version, "--file", table]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_a_release_that_lacks_an_option_of_the_recipes_is_not_added(doctor, index, tmp_path):
    packages.engine_source(index, "9.0.0", {"CMakeLists.txt": 'option(GGML_VULKAN_2 "" OFF)'})
    table = shutil.copy(TABLE, tmp_path)
    done = add_release("9.0.0", table, doctor.environment)
    assert (done.returncode, Path(table).read_bytes()) == (1, TABLE.read_bytes())
    assert "has no option GGML_VULKAN, so the build would lack Vulkan" in done.stdout


@pytest.mark.long
def test_the_real_release_gets_its_row_back(tmp_path):
    rows = TABLE.read_text().splitlines(keepends=True)
    table = tmp_path / "releases.toml"
    table.write_text("".join(row for row in rows if not row.startswith('"0.3.38"')))
    ranges = RANGES.read_text().splitlines(keepends=True)
    (tmp_path / RANGES.name).write_text("".join(row for row in ranges if not row.startswith('"0.3.38" = {')))
    done = add_release("0.3.38", table, plain_environment())
    assert (tmp_path / RANGES.name).read_text() == RANGES.read_text()
    assert (done.returncode, table.read_text()) == (0, TABLE.read_text())
    assert "new: LLAMA_CONNECT" in done.stdout
