from tests.tasks.sources.read.huggingface.conftest import one_thread

__all__ = ["one_thread"]
