"""What ships runs by itself: in a new environment, outside the checkout."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_wheel_and_a_git_install_each_run_the_demo(tmp_path):
    run(sys.executable, "-m", "venv", "environment", cwd=tmp_path)
    programs = tmp_path / "environment" / "bin"
    run(programs / "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("iceveil-*.whl")
    for source in (wheel, f"git+file://{ROOT}"):
        run(programs / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", source, cwd=tmp_path)
        assert "****@****.***" in run(programs / "iceveil", "demo", cwd=tmp_path)
        run(programs / "pip", "uninstall", "-y", "iceveil", cwd=tmp_path)
