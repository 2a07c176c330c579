from tests.autodiff.conftest import private_registry  # noqa: F401
