"""From a source's file to one callable `main` whose weights are arguments."""
