"""A reader for each kind of file. `opening.open_reader` chooses among them."""
