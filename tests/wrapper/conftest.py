from tests.support.speed import fast_tracing  # noqa: F401
