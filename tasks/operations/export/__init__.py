"""Export: a bundle's function in another format, checked before it is published."""
