from tests.cuda.conftest import work

__all__ = ["work"]
