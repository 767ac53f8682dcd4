"""Our errors, sorted by whose fault they are and whether trying again can help."""


class Error(Exception):
    """The base of every error that cmr and GridBatch raise."""


class UsageError(Error):
    """A call, a setting or a user's function breaks the interface. No retry can help."""


class LostRaceError(UsageError):
    """Another writer changed a table first. The change can be planned again on its version."""


class DataError(Error):
    """Input cannot be read as asked. No retry can help."""


class MissingError(DataError):
    """A file or queue is not there."""


class ChangedError(DataError):
    """A file is no longer the version that was listed."""


class ServiceError(Error):
    """A queue, the ledger or the store failed. It says nothing about the data."""


class UnavailableError(ServiceError):
    """Throttling, an outage or a lost reply. The call may or may not have been applied."""


class AccessError(ServiceError):
    """Credentials are missing or expired, or lack a permission."""


class UnfitWorkerError(Error):
    """This worker cannot run a job that another one may: another Python, a missing package."""


class JobFailedError(Error):
    """A job ended without success. The message holds the user's own traceback."""

    def __init__(self, *args: object, lost_race: bool = False) -> None:
        super().__init__(*args)
        self.lost_race = lost_race
