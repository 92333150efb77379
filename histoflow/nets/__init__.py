"""Multiple-instance networks: one architecture a file, in plain torch."""
