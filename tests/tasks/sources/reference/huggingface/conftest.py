from tests.tasks.sources.read.huggingface.conftest import (
    clean_llama,
    export_cache,
    llama,
    one_thread,
)

__all__ = ["clean_llama", "export_cache", "llama", "one_thread"]
