"""`decompile run`: have a model turn assembly into C.

This module checks the options, reads the functions and writes the output. `sampling` does the work.
"""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tokenmill.asm.corpus.compiler import Compiler
from tokenmill.asm.corpus.flags import parse_cflags
from tokenmill.asm.corpus.programs import require_program
from tokenmill.asm.decompilation.answers import Answer
from tokenmill.asm.decompilation.benchmark_listings import compile_listings
from tokenmill.asm.decompilation.c_file import format_c_file
from tokenmill.asm.decompilation.endpoint import Endpoint
from tokenmill.asm.decompilation.input_functions import (
    InputFunction,
    read_functions,
    require_form,
)
from tokenmill.asm.decompilation.model_identity import identify_local_model, identify_served_model
from tokenmill.asm.decompilation.ranking.answer_compiler import AnswerCompiler
from tokenmill.asm.decompilation.ranking.judge import AnswerJudge, warn_if_not_x86
from tokenmill.asm.decompilation.records import write_records
from tokenmill.asm.decompilation.sampling import (
    DEFAULT_TEMPERATURE,
    DecompileGenerationOptions,
    Sampler,
)
from tokenmill.asm.decompilation.scoring.execution import C_DIALECT
from tokenmill.asm.decompilation.selection import parse_addresses, select_functions
from tokenmill.core.errors import TokenmillError, require_choice, require_range
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, OptionGroup, OutputFile, as_list
from tokenmill.core.progress import warn
from tokenmill.core.table import format_counts, reused_suffix
from tokenmill.listings.forms import FORMS, Form
from tokenmill.listings.prompt import decompile_prompt
from tokenmill.model import loading
from tokenmill.model.generation import Generator
from tokenmill.model.metadata import ModelMetadata, read_model_metadata
from tokenmill.runner.file_output import FileOutput
from tokenmill.runner.job import Job
from tokenmill.sources.find import find_files
from tokenmill.sources.guesses import Guess, guess_lines
from tokenmill.sources.input_file import require_unchanged
from tokenmill.sources.versions import with_versions


class Decompiled(msgspec.Struct):
    """What `asm.decompile` wrote.

    Attributes:
        output: The path of the answers.
        functions: The functions that were given to the model.
        endings: The number of answers that are `finished`, `cut off` or `prompt too long`.
        tokens: The tokens in the answers that were kept.
        seconds: The time that generating and recompiling took, without loading the model.
        reused: Whether the output was already finished, so that nothing was done.
        resumed_functions: The greedy answers that were taken from an earlier run.
        listing: The form that was asked for or that the model was trained on, if there is one.
        compiled: The benchmark tasks that had to be compiled to get that form.
        guesses: What reading had to guess about the input.
        compiling: The answers that compile, or None if there was no compiler or no sandbox.
        exact_matches: The answers that compile to the input's own instructions and data, or None
            likewise.
    """

    output: str
    functions: int
    endings: dict[str, int]
    tokens: int
    seconds: float
    reused: bool = False
    resumed_functions: int = 0
    listing: str | None = None
    compiled: int = 0
    guesses: list[Guess] = []
    compiling: int | None = None
    exact_matches: int | None = None

    def describe(self) -> str:
        """Return the report that the command line prints."""
        report = (
            f"Wrote {self.output}: {self.functions:,} functions ({format_counts(self.endings)}), "
            f"{self.tokens:,} tokens in {self.seconds:,.1f} s{reused_suffix(self.reused)}."
        )
        if self.compiling is not None:
            report += f" {self.compiling:,} compile, and {self.exact_matches:,} match exactly."
        if self.compiled:
            report += f" {self.compiled:,} {self.listing} listings were compiled from c_func."
        return "\n".join([report, *guess_lines(self.guesses)])


class DecompileInputOptions(OptionGroup, frozen=True):
    """The options of `decompile run` that decide which listings the model is given.

    Attributes:
        function: The names of the functions to decompile, or None for all.
        address: Hexadecimal addresses within more functions to decompile, or None.
        func0: Whether each function is shown as `func0`, which may come from the model.
        listing: The form of the listings, which may come from the model. None takes any.
        compiler: The version of gcc if a benchmark's tasks are compiled, and otherwise None.
        limit: How many functions to decompile at most, or None for all.
    """

    function: list[str] | None
    address: list[str] | None
    func0: bool
    listing: Form | None
    compiler: str | None
    limit: int | None


class DecompileRankingOptions(OptionGroup, frozen=True):
    """The options of `decompile run` that decide the verdicts, and so which sample is kept.

    Attributes:
        answer_compiler: The version of the compiler, or None if the answers are not compiled.
        cflags: The words of `--cflags`.
    """

    answer_compiler: str | None
    cflags: list[str]


@with_shared_help
def decompile(
    model: str | Path,
    input: str | Path,
    output: OutputFile,
    *,
    function: Annotated[str | Sequence[str] | None, Flag("NAME")] = None,
    address: Annotated[str | int | Sequence[str | int] | None, Flag("HEX")] = None,
    func0: bool = False,
    listing: Form | None = None,
    limit: int | None = None,
    endpoint: Annotated[str | None, Flag("URL")] = None,
    samples: int = 1,
    temperature: float = DEFAULT_TEMPERATURE,
    seed: int = 0,
    compiler: Annotated[str | None, Flag("PROGRAM")] = None,
    cflags: Annotated[str, Flag("FLAGS")] = "",
    max_new_tokens: int = 512,
    batch_size: int = 8,
    precision: loading.Precision = "auto",
    sandbox: bool = True,
    overwrite: bool = False,
) -> Decompiled:
    """Decompile each function of a binary, or of assembly text, to C with a model.

    Each answer is compiled in a sandbox, and its result says how close the compiled instructions
    are to the input's. Running the command again with the same arguments resumes an interrupted
    run, and does nothing after a finished one.

    >>> decompile("out/merged", "a.out", "main.c", function="main").endings

    Args:
        model: A causal language model's hub name or folder, or an adapter. With an endpoint, it is
            the name under which the model is served.
        input: An object file, a program, a library, assembly text, the records of `asm build`, or a
            benchmark in LLM4Decompile's format.
        output: The file to write. It is JSON Lines, which `decompile score` reads, or a C file if
            its name ends in .c.
        function: Decompile only the function with this name.
        address: Decompile only the function that contains this address of a binary.
        func0: Rename each function to func0 in the prompt. This is automatic for a model that
            tokenmill trained on that name.
        listing: The form of the assembly in the prompt. `raw` has objdump's addresses, and
            `labelled` has labels and the function's constants. Default: the form that the model was
            trained on, or else `raw`.
        limit: Decompile only the first N functions.
        endpoint: Use this OpenAI-compatible server, such as http://localhost:8000/v1. The API key
            is read from OPENAI_API_KEY.
        samples: Generate up to N answers for each function, and keep the one that compiles to the
            code closest to the input. The first is greedy, and an exact match ends the search.
        temperature: The sampling temperature for each function's answers after the first.
        seed: The seed for sampling those answers.
        compiler: The compiler for the answers, ideally the one that compiled the input. Default:
            gcc.
        cflags: More flags for that compiler, such as the -march that the input was built with.
        max_new_tokens: The maximum number of tokens in an answer.
        batch_size: The number of prompts in a batch. With an endpoint, it is the number of
            concurrent requests.
        sandbox: Run the compiler in a sandbox, which is the default. Without the sandbox, the
            generated C can read your files while it is compiled.
    """
    server = Endpoint(endpoint, str(model)) if endpoint is not None else None
    if server is None:
        loading.require_training_libraries()
    require_range("--batch-size", batch_size, 1)
    generation = DecompileGenerationOptions(
        endpoint=server.url if server else None,
        samples=samples,
        temperature=temperature,
        seed=seed,
        max_new_tokens=max_new_tokens,
        batch_size=1 if server else batch_size,
        precision=precision,
    )
    if limit is not None:
        require_range("--limit", limit, 1)
    wanted_names = as_list(function)
    wanted_addresses = parse_addresses(address)
    out = FileOutput(output, overwrite=overwrite)
    # A server does not say how its model was trained.
    metadata = ModelMetadata() if server else read_model_metadata(model)
    form = _choose_form(model, metadata.listing, listing)
    func0 = func0 or metadata.func0

    files = with_versions(find_files(input))
    guesses: set[Guess] = set()
    functions = list(read_functions(input, func0, form, guesses))
    functions = select_functions(functions, wanted_names, wanted_addresses, input)[:limit]
    require_unchanged(files)
    compile_count = sum(each.to_compile is not None for each in functions)
    gcc = None
    if form:
        wanted_by = "--listing asks for" if listing else f"{model} was trained on"
        require_form(functions, form, input, wanted_by)
        if compile_count:
            fix = f"{wanted_by} {form} listings, so each c_func must be compiled to make one."
            require_program("gcc", fix)
            gcc = Compiler.find("gcc", [f"-std={C_DIALECT}"], form=form, func0=func0)

    input_options = DecompileInputOptions(
        function=wanted_names or None,
        address=[hex(each) for each in wanted_addresses] or None,
        func0=func0,
        listing=form,
        compiler=gcc.version if gcc else None,
        limit=limit,
    )
    flags = parse_cflags(cflags, Path.cwd())
    answer_compiler = _find_answer_compiler(compiler, flags, samples, sandbox)
    ranking = DecompileRankingOptions(
        answer_compiler=answer_compiler.version if answer_compiler else None, cflags=flags
    )
    identity = (
        identify_served_model(str(model), server.url) if server else identify_local_model(model)
    )
    job = Job.of(
        "decompile run",
        input_options,
        generation,
        ranking,
        tokenizer=identity.tokenizer,
        inputs=[*identity.inputs, *(file.as_job_input() for file in files)],
    )

    with out.open(job, [*identity.paths, *(file.location for file in files)]):
        if out.finished:
            stored = msgspec.convert(out.finished.result, Decompiled)
            return msgspec.structs.replace(
                stored, output=str(output), reused=True, guesses=sorted(guesses)
            )
        if gcc:
            listings = compile_listings(functions, gcc, input, sandbox=sandbox)
        else:
            listings = [each.asm for each in functions]
        prompts = [decompile_prompt(asm) for asm in listings]
        judge = AnswerJudge(answer_compiler, input) if answer_compiler else None
        targets = list(map(judge.target, functions, listings)) if judge else []
        if samples > 1:
            warn_if_not_x86(targets, input)
        with closing(server) if server else nullcontext(Generator(model, precision)) as completer:
            sampler = Sampler(
                model=completer,
                model_version=identity.version,
                options=generation,
                concurrent_requests=batch_size if server else 1,
                judge=judge,
                out=out,
                job=job,
            )
            started = time.monotonic()
            answers = sampler.best_answers(prompts, targets)
        verdicts = [answer.verdict for answer in answers if answer.verdict]
        _write_answers(out.staged_file, functions, answers)
        summary = Decompiled(
            output=str(output),
            functions=len(answers),
            endings=dict(Counter(answer.ending for answer in answers)),
            tokens=sum(answer.tokens for answer in answers),
            seconds=time.monotonic() - started,
            resumed_functions=sampler.resumed,
            listing=form,
            compiled=compile_count,
            guesses=sorted(guesses),
            compiling=sum(verdict.compiles for verdict in verdicts) if judge else None,
            exact_matches=sum(verdict.exact_match for verdict in verdicts) if judge else None,
        )
        out.publish(summary)
    if too_long := summary.endings.get("prompt too long"):
        warn(
            f"{too_long:,} listings do not fit the model's context, and have an empty answer. "
            "Use a model with a longer context."
        )
    return summary


def _choose_form(model: str | Path, recorded: str | None, requested: Form | None) -> Form | None:
    """Return the form of assembly to show `model`: `requested`, or else the one it was trained on.

    `recorded` is the form in the model's metadata. The result is None if there is neither. If the
    two differ, `requested` wins and a warning is printed.
    """
    trained_on = next((form for form in FORMS if form == recorded), None)
    if requested is None:
        return trained_on
    require_choice("--listing", requested, FORMS)
    if trained_on not in (None, requested):
        warn(
            f"{model} was trained on {trained_on} listings, and is now given {requested} ones. "
            "Leave out --listing to use the form that it was trained on."
        )
    return requested


def _find_answer_compiler(
    compiler: str | None, flags: list[str], samples: int, sandbox: bool
) -> AnswerCompiler | None:
    """Return the compiler for the answers, or warn and return None if it or the sandbox is missing.

    It raises a TokenmillError instead if `compiler` or `flags` is given or `samples` is over 1,
    since the user then relies on the answers being compiled.
    """
    try:
        return AnswerCompiler(compiler, flags, sandbox=sandbox)
    except TokenmillError as error:
        if samples > 1 or compiler or flags:
            raise
        warn(f"The answers will not be compiled, so they get no verdict. {error}")
        return None


def _write_answers(path: Path, functions: list[InputFunction], answers: list[Answer]) -> None:
    """Write the model's answer for each function to `path` as JSON Lines, replacing the file.

    A line has the function's identifying fields, and then the answer's. If `path` ends in `.c`,
    it is a C file instead.
    """
    if path.suffix == ".c":
        path.write_bytes(format_c_file(functions, answers).encode())
        return
    records: list[dict[str, Any]] = [
        {**function.key_fields, **answer.record_fields()}
        for function, answer in zip(functions, answers, strict=True)
    ]
    write_records(path, records)
