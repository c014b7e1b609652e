from tests.tasks.sources.fixtures import (
    clean_llama,
    export_cache,
    llama,
    one_thread,
)

__all__ = ["clean_llama", "export_cache", "llama", "one_thread"]
