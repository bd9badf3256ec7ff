"""Failures that are the user's to fix. The commands print them as one line, not a traceback."""


class InputError(ValueError):
    """A config, data set, weights file or argument is wrong. Names the file, item and remedy."""


class DownloadError(InputError):
    """A file could not be fetched."""


class ExportError(RuntimeError):
    """An exported model does not compute what the eager one does."""


class TrainingError(RuntimeError):
    """A run cannot go on, for example because its loss is no longer finite."""
