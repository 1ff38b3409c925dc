"""The errors that a user's mistake raises. Each message names the cause and, where there is one, the remedy."""


class DeltaloomError(Exception):
    """The base of every error that deltaloom raises on purpose."""


class ModelError(DeltaloomError):
    """A model cannot be found, fetched or read, or is of a kind that deltaloom does not run."""


class OptionError(DeltaloomError, ValueError):
    """An engine option is out of range, or asks for more than this machine has."""


class DeviceError(DeltaloomError):
    """There is no GPU that can run the model, or the one that did has failed."""


class RequestError(DeltaloomError, ValueError):
    """A prompt, a message or a sampling setting cannot be used."""


class ContextError(RequestError):
    """A prompt does not fit the context."""


class CheckpointError(DeltaloomError):
    """A saved sequence state is damaged, or belongs to other weights, numerics or another layout."""


class DataError(DeltaloomError, ValueError):
    """A file of training data, or some of its records, cannot be used."""


class TrainingError(DeltaloomError):
    """A training run has diverged, or cannot be saved or resumed."""


class PlanError(DeltaloomError):
    """A plan, or a batch for it, is inconsistent: a fault in the code that built it."""
