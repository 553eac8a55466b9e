"""What the tests take from Debian, fetched once."""

from pathlib import Path

from tests.interop.stack.tools import installed, run

SUITE = "bookworm"
PACKAGES = "python3,python3-venv,ca-certificates"


def debian_root() -> Path:
    """A minimal system with Python, so that the image builds with no registry. Making it needs root."""

    def install(folder: Path) -> None:
        folder.mkdir()
        run("debootstrap", "--variant=minbase", f"--include={PACKAGES}", SUITE, folder / "root")
        for package in (folder / "root/var/cache/apt/archives").glob("*.deb"):
            package.unlink()

    return installed("debian", (SUITE, PACKAGES), install) / "root"


def debian_program(program: str, package: str) -> Path:
    """A program unpacked from its package, whose service is not installed."""

    def install(folder: Path) -> None:
        folder.mkdir()
        run("apt-get", "download", package, cwd=folder)
        run("dpkg", "--extract", *folder.glob("*.deb"), folder)

    return installed(program, package, install) / "usr/bin" / program
