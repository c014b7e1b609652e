"""What is done with whole jobs and with published bundles."""
