import os
import shutil

import pytest


def program(*names):
    """The first that is installed."""
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    assert os.environ.get("BATON_TEST_PROGRAMS") != "required", f"{names[0]} is not installed."
    return pytest.skip(f"needs {' or '.join(names)}")
