"""These tests fetch and start outside programs. Their logs stay in pytest's temporary folder."""

from pathlib import Path

import pytest

# The first test to need a program also waits for its download.
TIMEOUT_SECONDS = 1800


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(TIMEOUT_SECONDS))
