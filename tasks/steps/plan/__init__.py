"""Plan: stages, shards, compile jobs and projected memory, from a model and the options alone."""
