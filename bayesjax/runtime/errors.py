"""Everything that bayesjax raises or warns on purpose."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any


class Error(Exception):
    """Base class of the errors that bayesjax raises; also raised for a bad option."""


class ModelError(Error):
    """The model cannot be fitted as it is written."""


class DataError(Error):
    """The data do not suit the model."""


class ConvergenceError(Error):
    """A search found no mode. `best` maps each site to its value at the best point reached."""

    def __init__(self, message: str, best: Any = None) -> None:
        super().__init__(message)
        self.best = best


class InferenceWarning(UserWarning):
    """A result was returned, but a check says that it may not be trustworthy."""


def warn(*messages: str, category: type[Warning] = InferenceWarning) -> None:
    """Issue the messages, if any, as one warning that points at the user's line."""
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    decorators = contextlib.__file__.removesuffix(".py")  # A prefix must be shorter than the path.
    if messages:
        text = " ".join(messages)
        warnings.warn(text, category, 2, skip_file_prefixes=(package, decorators))


def suggestion(given: object, known: Collection[str]) -> str:
    """The end of a message about a misspelt name: the nearest known name, and all of them."""
    close = get_close_matches(str(given), list(known), n=1)
    guess = f"Did you mean '{close[0]}'? " if close else ""
    return f"{guess}Choose from: {', '.join(known)}."
