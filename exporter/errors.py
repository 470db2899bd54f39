"""What can go wrong with a dump. Each message names the cause; the caller adds the file."""


class DumpError(Exception):
    """A file cannot be read as a dump."""


class Incomplete(DumpError):
    """The file is still being written, or shrank while it was read. A later try may succeed."""


class Unreadable(DumpError):
    """The file is damaged, in the wrong format or beyond a limit. Only a change to it can help."""


class Fault(Unreadable):
    """The exporter has failed at the file, by a bug or for lack of memory."""


class NotADump(DumpError):
    """The file is sound but holds no samples: a checkpoint, a metrics log, a data set."""


class RepeatedBatch(NotADump):
    """The file holds the samples of an earlier step once more."""


class Gone(DumpError):
    """The file no longer holds what was indexed."""


class Replaced(Gone):
    """The sample or the revision that a link names is no longer part of its step."""


class UsageError(Exception):
    """The command line or a config file is wrong."""


class StartupError(Exception):
    """The call is right, but the port or the state folder cannot be used."""
