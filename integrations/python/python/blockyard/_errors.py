"""The exceptions, one for each kind of error."""

from collections.abc import Sequence


class Error(Exception):
    """Any failure of blockyard."""

    missing_maps: Sequence[int] = ()
    """The maps that a shuffle's reader could not get, and that have to be run again."""


class Invalid(Error, ValueError):
    """The request makes no sense as given."""


class Unsupported(Invalid, TypeError):
    """The value can only be pickled, and that was not allowed."""


class NotFound(Error, KeyError):
    """There is no such block, shuffle or broadcast."""

    # A KeyError would show its message in quotes.
    __str__ = Error.__str__


class Conflict(Error):
    """The name already holds different content."""


class NoSpace(Error):
    """A budget or a disk is full."""


class Unavailable(Error):
    """A daemon, a disk or another writer did not answer. Trying again may help."""


class Corrupt(Error):
    """Stored or received bytes failed their checksum."""


class Denied(Error):
    """The caller is not allowed in."""


# The native module raises these.
BY_CODE = dict(enumerate([Invalid, NotFound, Conflict, NoSpace, Unavailable, Corrupt, Denied], 2))
