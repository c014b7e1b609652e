"""Which files a source is made of. Nothing here imports a framework."""
