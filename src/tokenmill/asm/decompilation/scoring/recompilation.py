"""Judge an answer that has no test: compile it in its function's place, and compare the code.

1. Compile the source file as it is, once for all answers to its functions.
2. Refuse an answer that has inline assembly, or that would change the text around it.
3. Compile the file with the answer in the function's place, and refuse an answer whose macros,
   attributes or directives could hide assembly.
4. Compare the function's instructions, its constants and what it depends on. A difference that
   comes only from line numbers does not count.
"""

import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from tokenmill.asm.corpus.function_records import FunctionRecord
from tokenmill.asm.decompilation.scoring.answer_text import (
    blank_comments_and_literals,
    extract_c,
    has_unpaired_comment_or_conditional,
    system_headers,
    without_includes,
)
from tokenmill.asm.decompilation.scoring.function_site import FunctionSite
from tokenmill.asm.decompilation.scoring.hidden_assembly import (
    adds_inline_assembly,
    find_hidden_assembly,
    mark_answer,
)
from tokenmill.asm.decompilation.scoring.object_comparison import (
    ObjectFile,
    first_difference,
    listing_similarity,
)
from tokenmill.asm.decompilation.scoring.source_copy import SourceCopy
from tokenmill.core.errors import RecordError, TokenmillError
from tokenmill.listings.forms import PADDING

RecompilationResult = Literal[
    "same", "differs", "does not compile", "no function", "uses assembly", "no answer"
]

# The time limit for the unchanged file, which is known to compile.
_BASELINE_SECONDS = 600
# With an answer, the file may take this many times as long as it did unchanged, plus `--timeout`.
_SLOWDOWN_ALLOWED = 3
_FIXED_LINE_NUMBER_FLAGS = ("-U__LINE__", "-D__LINE__=1", "-Wno-builtin-macro-redefined")
_IMMEDIATE = re.compile(r"\$0x[0-9a-f]+")


class RecompilationVerdict(NamedTuple):
    """How an answer's code compares with that of the original function.

    Attributes:
        result: The outcome.
        similarity: How alike the two listings are, from 0 to 1. None if the answer gave no code.
        detail: The first difference or the compiler's error, if there is one.
    """

    result: RecompilationResult
    similarity: float | None = None
    detail: str = ""


class BaselineBuild:
    """One C file, compiled unchanged at one optimization level, for comparing answers with."""

    def __init__(self, source: SourceCopy, level: str, timeout: float) -> None:
        """Compile and disassemble the unchanged C file at a level such as `O2`, to compare against.

        `timeout` does not limit this compilation. It is the seconds that each later one, with a
        model's answer in the file, gets on top of three times the time that this one took.

        Raises:
            TokenmillError: The file does not compile, or its code is not x86-64.
        """
        self._source = source
        self._level = level
        started = time.monotonic()
        try:
            self._object_file = self._compile({}, timeout=_BASELINE_SECONDS)
            compile_seconds = time.monotonic() - started
            self._listings = self._object_file.listings
        except RecordError as error:
            raise TokenmillError(
                f"{source.name} cannot be compared at {level}, even unchanged ({error}). Scoring "
                "needs x86-64, and the sources and the compiler that `asm build` had: check --root "
                "and --compiler."
            ) from None
        self._answer_timeout = timeout + _SLOWDOWN_ALLOWED * compile_seconds
        self._with_fixed_line_numbers: ObjectFile | None = None

    def defines(self, record: FunctionRecord) -> bool:
        """Return True if the compiled file has the record's function."""
        return record.name in self._listings

    def has_same_instructions(self, record: FunctionRecord) -> bool:
        """Return True if the function still compiles to the mnemonics that the model was shown."""
        return _sorted_mnemonics(self._listings[record.name]) == _sorted_mnemonics(record.asm)

    def judge(
        self, record: FunctionRecord, site: FunctionSite, answer: str
    ) -> RecompilationVerdict:
        """Compile a model's `answer` in place of the record's function, and compare the code.

        `defines(record)` must be True. `site` is that function's place in the source. The answer
        may have Markdown or reasoning around its C. A bad answer gives a verdict, and raises
        nothing.
        """
        if not answer.strip():
            return RecompilationVerdict("no answer")
        c = extract_c(answer, site.accepted_names)
        if adds_inline_assembly(c, record.c or ""):
            return RecompilationVerdict("uses assembly")
        if has_unpaired_comment_or_conditional(c):
            detail = "it leaves a comment or an #if unpaired"
            return RecompilationVerdict("does not compile", detail=detail)
        no_function = RecompilationVerdict(
            "no function", detail=f"it does not define {record.name}"
        )
        if "{" not in blank_comments_and_literals(c):
            return no_function

        try:
            c, object_file = self._compile_answer(site, c)
            for phrase in self._hidden_assembly(site, c):
                if phrase not in self._hidden_assembly(site, record.c or ""):
                    return RecompilationVerdict("uses assembly", detail=phrase)
            if object_file.content == self._object_file.content:
                return RecompilationVerdict("same", similarity=1.0)
            source = site.source_with(c)
            if record.name not in object_file.listings:  # It may have been inlined everywhere.
                source = site.source_with(c, force_emit=True)
                try:
                    object_file = self._compile({site.path: source})
                except RecordError:  # The function whose address is taken does not exist.
                    return no_function
            if record.name not in object_file.listings:
                return no_function
        except RecordError as error:
            return RecompilationVerdict("does not compile", detail=error.detail)
        return self._compare(record.name, object_file, {site.path: source})

    def _compile_answer(self, site: FunctionSite, c: str) -> tuple[str, ObjectFile]:
        """Compile the source file with `c`, a model's answer, in place of the function at `site`.

        If that fails, it is tried again without the answer's `#include` lines. Return the version
        of `c` that compiled and the object file, or raise a RecordError.
        """
        try:
            return c, self._compile({site.path: site.source_with(c)})
        except RecordError:
            # The file has its own headers, with which a model's guess may clash.
            c_without_includes = without_includes(c)
            if c_without_includes == c:
                raise
        return c_without_includes, self._compile({site.path: site.source_with(c_without_includes)})

    def _hidden_assembly(self, site: FunctionSite, c: str) -> list[str]:
        """Return a phrase for each way in which `c` could embed assembly, when it is at `site`.

        `c` is an answer or the original function. It is preprocessed within the source file, whose
        macros it may use. The rest of that file is not searched, and may well have assembly. A
        failure to preprocess gives a phrase too, and no error.
        """
        source = site.source_with(mark_answer(c, system_headers(c)))
        preprocessed = self._source.preprocess(
            self._level, replaced_files={site.path: source}, timeout=self._answer_timeout
        )
        return find_hidden_assembly(preprocessed)

    def _compare(
        self, function: str, object_file: ObjectFile, replaced_files: Mapping[Path, bytes]
    ) -> RecompilationVerdict:
        """Compare `function` in `object_file`, compiled from a model's answer, with the original.

        The verdict is `same`, or `differs` with a similarity and the first difference. A difference
        that comes only from `__LINE__` does not count. To check that, the source may be compiled
        again from `replaced_files`, which maps its path to its content with the answer in it.
        """
        difference = first_difference(self._object_file, object_file, function)
        if difference is None:
            return RecompilationVerdict("same", similarity=1.0)
        original_listing = self._listings[function]
        answer_listing = object_file.listings[function]
        # An `assert` compiles its line's number into an immediate, which says nothing of an answer.
        may_be_line_numbers = _differ_only_in_immediates(original_listing, answer_listing)
        if may_be_line_numbers and self._is_same_with_fixed_line_numbers(function, replaced_files):
            return RecompilationVerdict("same", similarity=1.0)
        similarity = round(listing_similarity(original_listing, answer_listing), 4)
        return RecompilationVerdict("differs", similarity, difference)

    def _is_same_with_fixed_line_numbers(
        self, function: str, replaced_files: Mapping[Path, bytes]
    ) -> bool:
        """Return True if an answer gives the original's code once `__LINE__` is 1 everywhere.

        This is for use after a plain comparison has failed. It returns False if the original file's
        code does not depend on `__LINE__`, or if either version fails to compile in this way.

        `function` is the name of the function to compare. `replaced_files` maps the source's
        resolved path to its content with the answer in it.
        """
        try:
            if self._with_fixed_line_numbers is None:
                self._with_fixed_line_numbers = self._compile({}, _FIXED_LINE_NUMBER_FLAGS)
            original = self._with_fixed_line_numbers
            if original.content == self._object_file.content:  # The file uses no line numbers.
                return False
            answer = self._compile(replaced_files, _FIXED_LINE_NUMBER_FLAGS)
            if function not in original.listings or function not in answer.listings:
                return False
            return first_difference(original, answer, function) is None
        except RecordError:  # A macro may make names of line numbers, which then clash.
            return False

    def _compile(
        self,
        replaced_files: Mapping[Path, bytes],
        extra_flags: Sequence[str] = (),
        timeout: float | None = None,
    ) -> ObjectFile:
        """Compile the C file in the sandbox, and return the object file, or raise a RecordError.

        `replaced_files` maps the resolved path of the file or of a header to content to use in its
        place. `timeout` is in seconds, and None means the limit set for compiling a model's answer.
        """
        result = self._source.compile(
            self._level,
            replaced_files=replaced_files,
            extra_flags=extra_flags,
            timeout=self._answer_timeout if timeout is None else timeout,
        )
        if result.status != 0:
            raise RecordError("does not compile", result.failure_message())
        return ObjectFile(result.stdout, self._source.compiler.objdump)


def _differ_only_in_immediates(first: str, second: str) -> bool:
    """Return True if two listings are equal apart from literal numbers such as `$0x2a`."""
    return _IMMEDIATE.sub("", first) == _IMMEDIATE.sub("", second)


def _sorted_mnemonics(listing: str) -> list[str]:
    """Return the mnemonics of a function's assembly text, sorted, with repeats.

    `listing` is in the form of `FunctionRecord.asm`, with one unindented instruction per line.
    Labels, constants and padding are left out, and `lea` counts as `mov`, since a linker may turn
    one into the other. The same code then gives the same list, whether or not it was linked.
    """
    mnemonics = [
        line.split()[0].replace("lea", "mov")
        for line in listing.splitlines()
        if line[:1].isalpha() and not PADDING.match(line)
    ]
    return sorted(mnemonics)
