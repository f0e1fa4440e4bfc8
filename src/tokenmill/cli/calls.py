"""The one way that a command calls its function and prints the result."""

from collections.abc import Callable
from typing import Any, TypeVar

Summary = TypeVar("Summary")


def call(
    function: Callable[..., Summary], arguments: dict[str, Any], view: Callable[[Summary], str]
) -> None:
    """Pass a command's `locals()` to `function`, then print its summary through `view` or as JSON.

    Names that `function` does not take are left out: `--json`, and what the command imported.
    """
    import inspect

    import msgspec

    from tokenmill.progress import printable

    accepted = inspect.signature(function).parameters
    summary = function(**{name: value for name, value in arguments.items() if name in accepted})
    if arguments.get("as_json"):
        import json

        print(json.dumps(msgspec.to_builtins(summary, enc_hook=str)))
    else:
        print(printable(view(summary)))
