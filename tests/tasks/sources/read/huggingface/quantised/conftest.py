from tests.tasks.sources.read.huggingface.conftest import export_cache, one_thread

__all__ = ["export_cache", "one_thread"]
