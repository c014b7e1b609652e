"""Text generation from a language model's bundle."""
