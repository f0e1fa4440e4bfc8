"""Parsing of a list or an object that a table holds as text, such as JSON in a CSV cell.

The caller decides whether a text looks like such a value, and what to do if it is not one.
"""

import ast
import json
import re
import warnings
from typing import Any

import msgspec

# The places where NumPy's way of printing an array is not a Python literal. Quoted strings are
# matched whole, so that nothing inside them is changed.
_NUMPY_SYNTAX = re.compile(
    r"""
      (?P<item_end> '(?:[^'\\]|\\.)*+' | "(?:[^"\\]|\\.)*+" | [}\])] )  # a string, or a bracket
      (?P<gap> \s+ (?=['"{\[]|array) )?     # white space, and no comma, before the next item
    | \barray(?=\()                         # the name in array([...], dtype=object)
    | ,\s*dtype=\w+                         # and its dtype
    | \b(?P<nan>nan)\b                      # a missing value
    """,
    re.VERBOSE,
)


def parse_json_cell(text: str, *, strict: bool = False) -> Any:
    """Return the value that `text` spells as JSON.

    Args:
        strict: Refuse `NaN`, `Infinity`, numbers out of range and lone surrogates, as msgspec does.
            Otherwise they are accepted, as by Python's `json`.

    Raises:
        ValueError: The text is not JSON.
        RecursionError: The value is nested too deeply.
    """
    try:
        return msgspec.json.decode(text)  # about three times as fast as `json`
    except ValueError:
        if strict:
            raise
    return json.loads(text)


def parse_json_or_pandas_cell(text: str) -> Any:
    """Return the value that `text` spells as JSON, or as pandas writes a list or dict to CSV.

    pandas writes Python's or NumPy's `repr`, such as `[{'role': 'user'} {'role': 'assistant'}]`.
    The result has JSON's types only: tuples and arrays become lists. The `nan` of a `repr` becomes
    None, but `NaN` in JSON stays a float.

    Raises:
        ValueError: The text is neither, or is nested too deeply.
    """
    try:
        return parse_json_cell(text)
    except (ValueError, RecursionError):
        return _parse_pandas_cell(text)


def _parse_pandas_cell(text: str) -> Any:
    """Return the value of a Python or NumPy `repr`, in JSON's types, or raise ValueError."""
    literal = _NUMPY_SYNTAX.sub(_as_python_syntax, text.strip())
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes
            value = ast.literal_eval(literal)
        return json.loads(json.dumps(value))
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        raise ValueError("it is text, and not JSON") from None


def _as_python_syntax(match: re.Match[str]) -> str:
    """Return the replacement for one match of `_NUMPY_SYNTAX`, to make a Python literal.

    `nan` becomes `None`, and a missing comma between two items is added. The name `array` and its
    `dtype` are removed. A quoted string or a bracket stays as it is.
    """
    if match["nan"]:
        return "None"
    if match["gap"]:
        return match["item_end"] + ","
    return match["item_end"] or ""
