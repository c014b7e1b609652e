"""A Hugging Face folder, which transformers, vLLM and SGLang load."""
