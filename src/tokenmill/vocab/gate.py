"""Change a byte-level pre-tokenizer so that it keeps a domain's lines whole.

BPE never merges across the boundaries that the pre-tokenizer makes, so a token could not span a
whole line such as `push   %rbp`. The *gate* is a first alternative, put before the pattern of each
split stage, that matches one whole line of the domain. All other text is split as before.

Added tokens are matched before the pre-tokenizer runs. So the gate saves little with a base such as
Pythia, whose added tokens for runs of spaces have already split each line.
"""

import re
from collections.abc import Callable

from tokenizers import Regex, pre_tokenizers

from tokenmill.core.errors import TokenmillError
from tokenmill.tokenizer.files.pretokenizers import (
    DIGITS_THEN_GPT2,
    GPT2,
    LINE_START,
    WHOLE_TEXT,
    split_stage,
)
from tokenmill.tokenizer.files.spec import Spec, pretokenizer_stages

# Python's syntax that other engines read differently, and what they all read alike.
_PORTABLE_SYNTAX = {"^": LINE_START, "$": r"(?![^\r\n])", "(?P<": "(?<"}
# Finds that syntax. It also matches escapes and classes, to skip any `^` or `$` inside them.
_PATTERN_SYNTAX = re.compile(
    r"""
    \\[pP]\{[^}]*\} | \\.                       # a Unicode property, or another escape
    | \[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]      # a character class
    | \(\?P< | [$^]                             # a named group, or an anchor
    """,
    re.VERBOSE,
)
# The (behavior, invert) settings with which a Split stage keeps each match as one pre-token.
_KEEPS_MATCHES = {("Isolated", False), ("Isolated", True), ("Removed", True)}


def line_regex(pattern: str) -> str:
    """Turn a pattern for a line's text into a `tokenizers` regex for the line with its line end.

    The result requires an LF or CRLF after the pattern. It adds no anchor at the line's start,
    which `line_matcher` and `add_gate` do. Anchors and named groups in `pattern` may be in Python's
    syntax. Raises TokenmillError if it is invalid.
    """
    portable = _PATTERN_SYNTAX.sub(lambda found: _PORTABLE_SYNTAX.get(found[0], found[0]), pattern)
    regex = rf"(?:{portable})\r?\n"
    try:
        # The pattern is also compiled alone, since the group around it would balance `a)(b`.
        Regex(portable)
        Regex(regex)
    except Exception as error:  # the library raises plain Exception
        raise TokenmillError(f"--line-pattern is not a regular expression: {error}.") from None
    return regex


def line_matcher(regex: str) -> Callable[[str], bool]:
    """Return a function that says whether a line, with its line end, matches `regex` in full.

    `regex` is in the syntax of `tokenizers`, whose engine does the matching, and must cover the
    line end too.
    """
    # `tokenizers` has no match function, but a line matches if removing matches leaves nothing.
    remover = pre_tokenizers.Split(Regex(WHOLE_TEXT.format(regex)), "removed")
    return lambda line: not remover.pre_tokenize_str(line)


def add_gate(pre_tokenizer: Spec | None, regex: str, *, indented: bool) -> Spec:
    """Return a pre-tokenizer that keeps lines matching `regex` whole, and is otherwise the same.

    Raises TokenmillError if the pre-tokenizer is None or empty, adds a prefix space, or has a stage
    that cannot be made to keep a line whole.

    Args:
        pre_tokenizer: The `pre_tokenizer` of a byte-level tokenizer.json. It is not changed.
        regex: Matches a whole line with its line end, in the syntax of `tokenizers`.
        indented: Whether such lines can start with white space. They then get a stage of their own,
            since the base would take their indent along with the line end before it.
    """
    all_stages = pretokenizer_stages(pre_tokenizer)
    if not all_stages:
        raise _cannot_gate_error("is missing, so nothing maps the text to bytes")
    *stages, byte_level = all_stages
    if byte_level["type"] != "ByteLevel" or byte_level.get("add_prefix_space"):
        raise _cannot_gate_error("adds a prefix space or splits after mapping bytes")
    split_stages = [_as_regex_split(stage) for stage in stages]
    if byte_level.get("use_regex", True):
        # ByteLevel's built-in pattern cannot be gated, so it becomes a stage of its own.
        if split_stages and split_stages[-1] == split_stage(r"\p{N}"):
            # As one stage, or the text after a digit would look like the start of a line.
            split_stages[-1] = split_stage(DIGITS_THEN_GPT2)
        else:
            split_stages.append(split_stage(GPT2))

    gated_stages = [split_stage(LINE_START + regex)] if indented else []
    for stage in split_stages:
        # The first stage finds a line in the text. Later ones get it as a whole pre-token.
        gate = WHOLE_TEXT.format(regex) if gated_stages else LINE_START + regex
        gated_stages.append({**stage, "pattern": {"Regex": f"{gate}|{stage['pattern']['Regex']}"}})
    byte_mapping = {**byte_level, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [*gated_stages, byte_mapping]}


def has_gate(pre_tokenizer: Spec | None) -> bool:
    """Return True if the `pre_tokenizer` of a tokenizer.json was made by `add_gate`."""
    patterns = (
        stage.get("pattern", {}).get("Regex", "") for stage in pretokenizer_stages(pre_tokenizer)
    )
    return any(pattern.startswith(LINE_START) for pattern in patterns)


def _as_regex_split(stage: Spec) -> Spec:
    """Return a pre-tokenizer stage as an equivalent Split stage with a regular expression.

    Raises TokenmillError unless it is a Digits stage, or a Split stage that keeps its matches.
    """
    if stage["type"] == "Digits":
        # In tokenizers 0.23, the two may differ on U+11DE0 to U+11DE9 and U+16FF4 to U+16FF6.
        return split_stage(r"\p{N}" if stage["individual_digits"] else r"\p{N}+")
    keeps_matches = (stage.get("behavior"), stage.get("invert")) in _KEEPS_MATCHES
    if stage["type"] != "Split" or not keeps_matches:
        raise _cannot_gate_error(f"has a {stage['type']} stage that cannot keep a line whole")
    regex = stage["pattern"].get("Regex") or re.escape(stage["pattern"]["String"])
    return {**stage, "pattern": {"Regex": regex}}


def _cannot_gate_error(cause: str) -> TokenmillError:
    """Return the error for a base that takes no gate. `cause` says what its pre-tokenizer does."""
    return TokenmillError(
        f"The base's pre-tokenizer {cause}. Extend it without --domain and --line-pattern."
    )
