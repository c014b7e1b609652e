"""File formats that both checkpoints and bundles use."""
