"""Quality: how well a bundle predicts the user's own text."""
