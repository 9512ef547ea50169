"""What concretization gives: a key, and a graph with no branch left in it."""
