"""From loops that are bound to a GPU's blocks and threads, to the program of one thread."""
