"""Apart from the search, so that logging a run needs no torch."""


class PrunedError(Exception):
    """The trial was stopped because it trailed the earlier ones."""
