import os
import shutil

import pytest


@pytest.fixture
def bubblewrap():
    """Skips on a developer's machine without the sandbox, but never in CI."""
    if not shutil.which("bwrap") and not os.environ.get("CI"):
        pytest.skip("needs the system package bubblewrap")
