"""`hloflow endpoint`: a bundle behind OpenAI's HTTP API. It needs the `endpoint` extra."""
