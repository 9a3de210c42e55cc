from tests.fakeaccel.collectives.conftest import nothing_is_left_behind  # noqa: F401
