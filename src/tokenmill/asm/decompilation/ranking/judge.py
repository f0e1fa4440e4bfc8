"""Give an answer its verdict, by comparing what it compiles to with the input function.

1. Take the C out of the answer, and give the function the input's name.
2. Compile it in the sandbox, in each way that could have made the input, until one matches.
3. Refuse it if it hands instructions to the assembler.
4. Compare the listings. For a binary these are labelled ones, which show the constants, whichever
   form the model was given.
5. If they are the same, make sure that no data is left unchecked. Only then is the match exact.
"""

import re
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from tokenmill.asm.corpus.compiler import ALL_LEVELS
from tokenmill.asm.corpus.disassembly.elf import ElfImage
from tokenmill.asm.corpus.disassembly.labelled import labelled_functions
from tokenmill.asm.corpus.disassembly.objdump import WHOLE_BINARY_SECONDS, listings_of
from tokenmill.asm.corpus.names import BENCHMARK_NAME, base_name
from tokenmill.asm.decompilation.answers import Verdict
from tokenmill.asm.decompilation.input_functions import InputFunction
from tokenmill.asm.decompilation.ranking.answer_compiler import AnswerCompiler
from tokenmill.asm.decompilation.ranking.build_flags import possible_builds
from tokenmill.asm.decompilation.ranking.definitions import (
    CompiledCode,
    name_variables_by_address,
    unconfirmed_definition,
)
from tokenmill.asm.decompilation.ranking.similarity import closeness, comparable_listing
from tokenmill.asm.decompilation.scoring.answer_text import (
    extract_c,
    replace_words,
    words_in,
    written_function_name,
)
from tokenmill.asm.decompilation.scoring.hidden_assembly import adds_inline_assembly
from tokenmill.asm.decompilation.scoring.object_comparison import ObjectFile, quote_line
from tokenmill.core.errors import RecordError
from tokenmill.core.progress import warn
from tokenmill.listings.forms import form_of

_HEADING = re.compile(r"<(.+)>:\s*")
_X86_REGISTER = re.compile(r"%(?:[re]\w\w?|xmm)")
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*")
# Only listings that are the same get 1, even if they differ in nothing that `closeness` counts.
_MOST_FOR_A_DIFFERENCE = 0.9999
# The sections of thread-local variables, whose initial values `ElfImage` does not load.
_THREAD_LOCAL_SECTIONS = (b".tdata", b".tbss")


class Target(NamedTuple):
    """The function that answers are compared with.

    Attributes:
        name: Its name, as a C identifier.
        listing: Its assembly in either form, under a heading with that name.
        level: The optimization level, if its record has one.
        expected_names: The names that an answer may give it, starting with the one that was shown.
        allows_other_names: Whether an answer may make up a name. `decompile score` allows none, so
            this is False for the records that it can score.
    """

    name: str
    listing: str
    level: str | None
    expected_names: tuple[str, ...]
    allows_other_names: bool


class AnswerJudge:
    """Judges the answers for the functions of one input. Several threads may use it at once."""

    def __init__(self, compiler: AnswerCompiler, input_path: str | Path) -> None:
        """Prepare to judge with `compiler`. If the input is an x86-64 binary, disassemble it."""
        self._compiler = compiler
        self._binary = _load_if_binary(input_path)

    def target(self, function: InputFunction, listing: str) -> Target:
        """Return what to compare the answers for `function` with. The model is shown `listing`.

        For a binary input, that is the function's labelled listing from the binary, whichever form
        the model is shown. Otherwise it is `listing` itself.
        """
        fields = function.key_fields
        shown_name = _identifier_in_heading(listing)
        if self._binary:
            listing = self._binary.listings.get(fields["name"], listing)
        listing = listing.strip() + "\n"
        name = _identifier_in_heading(listing)
        if heading := _HEADING.match(listing):
            listing = re.sub(rf"<{re.escape(heading[1])}(?=[>+@])", f"<{name}", listing)
        else:
            listing = f"<{name}>:\n{listing}"
        level = fields.get("opt", fields.get("type"))
        return Target(
            name=name,
            listing=listing,
            level=level if level in ALL_LEVELS else None,
            expected_names=(shown_name, name, BENCHMARK_NAME),
            allows_other_names="task_id" not in fields and "source_file" not in fields,
        )

    def judge(self, target: Target, answer: str) -> Verdict:
        """Return the verdict on a model's text, at the level at which it comes closest to `target`.

        If `target.level` is set, no other optimization level is tried. The answer may have Markdown
        or reasoning around its C. A bad answer raises nothing.
        """
        c = extract_c(answer, target.expected_names)
        written_name = written_function_name(c, target.expected_names)
        if written_name in target.expected_names or target.allows_other_names:
            c = replace_words(c, {written_name: target.name})
        if adds_inline_assembly(c, original=""):
            return Verdict("uses assembly", detail="it has inline assembly")
        if target.name not in words_in(c):
            return _not_defined(target)

        has_fixed_addresses = bool(self._binary and self._binary.image.has_fixed_addresses)
        builds = possible_builds(target.listing, target.level, has_fixed_addresses)
        # Several levels often give the same code, which is then compared only once.
        verdicts: dict[bytes, Verdict] = {}
        for build in builds:
            try:
                object_code, hidden_assembly = self._compiler.compile(c, target.name, build)
                if hidden_assembly:
                    return Verdict("uses assembly", detail=hidden_assembly[0])
                if object_code not in verdicts:
                    verdicts[object_code] = self._compare(target, c, object_code, build.level)
            except RecordError as error:
                return Verdict("does not compile", detail=error.detail)
            if verdicts[object_code].result != "differs":
                return verdicts[object_code]
        return max(verdicts.values(), key=lambda verdict: verdict.similarity or 0)

    def _compare(self, target: Target, c: str, object_code: bytes, level: str) -> Verdict:
        """Compare `target` with `object_code`, which is the answer `c` compiled at `level`.

        The verdict is `exact match`, `differs`, or `does not compile` if the function is not
        defined. The same instructions still give `differs`, with a similarity of 1, if the answer's
        data or helper functions differ from the input's, or if the input does not show them.

        Raises:
            RecordError: The object file cannot be disassembled.
        """
        is_raw = form_of(target.listing) == "raw"
        object_file = ObjectFile(object_code, "objdump")
        answer = CompiledCode(object_file.listings, object_file.image)
        listings = object_file.raw_listings() if is_raw else answer.listings
        if target.name not in listings or target.name not in answer.listings:
            return _not_defined(target)

        original = comparable_listing(target.listing)
        listing = comparable_listing(listings[target.name])
        listing, addresses = name_variables_by_address(listing, original, words_in(c))
        if listing != original:
            similarity = min(round(closeness(original, listing), 4), _MOST_FOR_A_DIFFERENCE)
            return Verdict("differs", similarity, level, _first_difference(original, listing))

        if is_raw and "(%rip)" in original:
            unconfirmed: str | None = "the data, which a raw listing does not show"
        elif any(section in object_code for section in _THREAD_LOCAL_SECTIONS):
            unconfirmed = "the value of a thread-local variable"
        else:
            unconfirmed = unconfirmed_definition(answer, target.name, self._binary, addresses)
        if unconfirmed:
            detail = f"the instructions are the same, but the input does not confirm {unconfirmed}"
            return Verdict("differs", 1.0, level, detail)
        return Verdict("exact match", 1.0, level)


def warn_if_not_x86(targets: list[Target], input_path: str | Path) -> None:
    """Warn that ranking means little if no listing of the input names an x86 register."""
    if not any(_X86_REGISTER.search(target.listing) for target in targets):
        warn(
            f"{input_path} does not look like x86-64 code in AT&T syntax, so the similarities "
            "mean little. The answer that is kept may be no better than any other that compiles."
        )


def _load_if_binary(path: str | Path) -> CompiledCode | None:
    """Disassemble the file at `path`, or return None if it is not a single x86-64 ELF file.

    A static library gives None. So does a file on which objdump fails, with a warning.
    """
    if not Path(path).is_file():
        return None
    try:
        image = ElfImage(path)
    except RecordError:
        return None
    try:
        functions = labelled_functions(path, timeout=WHOLE_BINARY_SECONDS)
    except RecordError as error:
        warn(
            f"The data in {path} could not be read ({error}). Answers are compared with the "
            "listings alone, so fewer of them can match exactly."
        )
        return None
    return CompiledCode(listings_of(functions), image)


def _identifier_in_heading(listing: str) -> str:
    """Return a listing's name without a suffix like `.isra.0`, or `func0` if it is not valid C."""
    heading = _HEADING.match(listing.lstrip())
    name = base_name(heading[1]) if heading else ""
    return name if _IDENTIFIER.fullmatch(name) else BENCHMARK_NAME


def _not_defined(target: Target) -> Verdict:
    return Verdict("does not compile", detail=f"it does not define {target.name}")


def _first_difference(original: str, listing: str) -> str:
    """Quote the first line of `listing` that differs from `original`. There must be one."""
    pairs = zip_longest(original.splitlines(), listing.splitlines(), fillvalue="the end")
    expected, actual = next(pair for pair in pairs if pair[0] != pair[1])
    return f"{quote_line(actual)} for {quote_line(expected)}"
