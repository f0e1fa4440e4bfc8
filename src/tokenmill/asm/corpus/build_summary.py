"""What `asm build` returns and prints."""

import re

import msgspec

from tokenmill.core.table import format_counts

# How gcc and clang report an `#include` that they cannot find.
_MISSING_HEADER = re.compile(r"No such file or directory|file not found")


class CompileFailure(msgspec.Struct):
    """A C file that gave no records.

    Attributes:
        source_file: Its path from the root.
        reason: A short phrase, such as `does not compile` or `timed out`.
        detail: More about it, such as the compiler's first error message.
    """

    source_file: str
    reason: str
    detail: str


class BuildSummary(msgspec.Struct):
    """What `asm.build` wrote.

    Attributes:
        output: The path of the corpus.
        files: The C files that were found, which is `compiled` plus `failed`.
        compiled: The files that compiled at every level.
        failed: The files that did not.
        without_functions: The compiled files that define no function.
        records: The records written, one for each function and level.
        records_with_c: The records that have their function's C.
        instructions: The instructions in all listings.
        failures: The first few files that failed.
        failures_file: The path of the file that lists all failures, if there are any.
        files_resumed: The files whose result was taken from an earlier run.
        without_c: The number of records that have no C, for each reason.
        records_that_inline: The records with C whose listing has another function's code too.
        compile_commands: The path of the compilation database, if one was used.
        files_in_database: The files that took flags from it.
        timed_out: The failed files that took too long. The same call again retries them.
    """

    output: str
    files: int
    compiled: int
    failed: int
    without_functions: int
    records: int
    records_with_c: int
    instructions: int
    failures: list[CompileFailure]
    failures_file: str | None
    files_resumed: int
    without_c: dict[str, int] = {}
    records_that_inline: int = 0
    compile_commands: str | None = None
    files_in_database: int = 0
    timed_out: int = 0

    def describe(self) -> str:
        """Return the report that the command line prints."""
        lines = [
            f"Wrote {self.output}: {self.records:,} records ({self.records_with_c:,} with their C "
            f"source), {self.instructions:,} instructions."
        ]
        if self.records_that_inline:
            lines.append(
                f"In {self.records_that_inline:,} of the records with C source, the assembly "
                "includes an inlined function."
            )
        if self.without_c:
            lines.append(
                "Records without C source, by the reason in their `no_c` field: "
                f"{format_counts(self.without_c)}."
            )
        lines.append(
            f"Files: {self.files:,} found, {self.compiled:,} compiled "
            f"({self.without_functions:,} define no function), {self.failed:,} failed."
        )
        if self.compile_commands:
            lines.append(f"{self.files_in_database:,} took flags from {self.compile_commands}.")
        if self.files_resumed:
            lines.append(f"An earlier run had done {self.files_resumed:,} of them.")
        for failure in self.failures:
            lines.append(f"  {failure.source_file} {failure.reason}: {failure.detail}")
        if self.failures_file:
            lines.append(f"All failures are listed in {self.failures_file}.")
        if self.timed_out:
            lines.append(f"The same command again retries the {self.timed_out:,} that timed out.")
        if any(_MISSING_HEADER.search(failure.detail) for failure in self.failures):
            lines.append("Name a missing header's folder with --cflags '-I DIR'.")
        return "\n".join(lines)
