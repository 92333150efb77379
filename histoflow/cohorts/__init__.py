"""Tables, labels and patient splits."""
