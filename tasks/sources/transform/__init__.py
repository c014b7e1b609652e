"""Transform: the weights that were read become the weights that ship."""
