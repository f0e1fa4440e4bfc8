"""Try again after a passing error, and word a lasting one without a secret in it."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

from tokenmill.core.errors import TokenmillError, TransientError

Result = TypeVar("Result")

_PAUSES = (0.5, 1, 2, 4, 8)
_LONGEST_PAUSE = 300
_FINAL_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, ValueError, ImportError)
_SECRETS = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|\?[^\s/]*=\S*")


def without_secrets(text: str) -> str:
    """Any URL in the text loses its password and its query, which may be a signature."""
    return _SECRETS.sub("", text)


def retrying(name: str, action: Callable[[], Result]) -> Result:
    pauses = list(_PAUSES)
    while True:
        try:
            return action()
        except TokenmillError:
            raise
        except Exception as error:  # each client has error types of its own
            response = getattr(error, "response", error)
            status = getattr(response, "status_code", None) or getattr(response, "status", None)
            if isinstance(status, int) and status >= 400:
                cause, final = f"HTTP {status}", status < 500 and status not in (408, 429)
            else:
                cause = f"{type(error).__name__}: {error}"
                final = isinstance(error, _FINAL_ERRORS) or "Credentials" in type(error).__name__
            if final or not pauses:
                fix = (
                    "Check the address and your credentials, then run the same command again."
                    if final
                    else "The server or the network kept failing. Run the same command again later."
                )
                name, cause = without_secrets(name), without_secrets(cause)
                raise TransientError(f"Cannot read {name} ({cause}). {fix}") from None
            asked = str((getattr(response, "headers", None) or {}).get("Retry-After", ""))
            pause = pauses.pop(0)
            time.sleep(min(int(asked), _LONGEST_PAUSE) if asked.isdigit() else pause)
