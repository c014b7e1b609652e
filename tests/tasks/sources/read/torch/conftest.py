from tests.tasks.sources.fixtures import one_thread

__all__ = ["one_thread"]
