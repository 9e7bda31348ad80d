from tests.store.conftest import quick_sweep, replica  # noqa: F401
