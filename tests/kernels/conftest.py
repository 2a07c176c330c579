import pytest

from ortgrad.runtime import bridge

pytest.register_assert_rewrite("tests.kernels.graphs")


@pytest.fixture(autouse=True)
def _needs_generated_code():
    if obstacle := bridge.obstacle():
        pytest.skip(f"no generated kernels: {obstacle}")
