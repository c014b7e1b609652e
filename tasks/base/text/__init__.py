"""The texts that a model is calibrated and measured with."""
