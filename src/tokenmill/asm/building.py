"""`asm build`: a folder of C becomes a corpus of listings, in parts that survive a kill."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec
import xxhash

from tokenmill.asm.build_state import BuildState, BuildSummary, Failure, Part
from tokenmill.asm.compiler import LEVELS, Compiler, parse_flags, readable_name
from tokenmill.asm.disassemble import require_objdump
from tokenmill.asm.programs import require_program, run_program
from tokenmill.asm.source_tree import c_files, content_hash
from tokenmill.atomic import write_atomically
from tokenmill.errors import RecordError, TokenmillError, require_choice, require_range
from tokenmill.progress import Advance, progress
from tokenmill.run.executor import ExecutorChoice, check_executor, run_tasks

_MOST_FILES_IN_A_PART = 64


class _CompilePart(msgspec.Struct):
    compiler: Compiler
    root: Path

    def __call__(self, task: tuple[Path, list[str]], advance: Advance) -> None:
        path, names = task
        lines, counts, failures = [], Counter[str](), []
        for name in names:
            try:
                functions = self.compiler.functions(self.root, name)
            except RecordError as error:
                failures.append(Failure(readable_name(name), error.reason, error.detail))
            else:
                lines.append(msgspec.json.Encoder().encode_lines(functions))
                counts.update(
                    without_functions=int(not functions),
                    records=len(functions),
                    records_with_c=sum(function.c is not None for function in functions),
                    instructions=sum(function.asm.count("\n") - 1 for function in functions),
                )
            advance(1)
        write_atomically(path, msgspec.msgpack.encode(Part(b"".join(lines), {**counts}, failures)))


def build(
    root: str | Path,
    output: str | Path,
    *,
    cflags: str = "",
    compiler: str = "gcc",
    opt: Sequence[str] | None = None,
    only: Sequence[str] | None = None,
    func0: bool = False,
    timeout: float = 60,
    workers: int | None = None,
    executor: ExecutorChoice = "local",
    overwrite: bool = False,
) -> BuildSummary:
    """Compile every C file under `root`, and write a JSON line for each function and level.

    The same call again goes on from where it was stopped, or does nothing if it finished.
    """
    check_executor(workers, executor)
    root, output = Path(root).resolve(), Path(output)
    if not root.is_dir():
        raise TokenmillError(f"{root} is not a folder. Give the folder that holds the C files.")
    if output.is_dir():
        raise TokenmillError(f"{output} is a folder. Give -o a file, such as corpus.jsonl.")
    require_range("--timeout", timeout, 0.001, 86_400)
    require_program(compiler, "Install it (on Debian: apt install gcc), or pass --compiler.")
    require_objdump()
    flags, include_folders = parse_flags(cflags, root)
    toolchain = Compiler(compiler, flags, _levels(opt), func0, timeout)
    toolchain.check()
    names = c_files(root, [only] if isinstance(only, str) else only or [])
    outside = [folder for folder in include_folders if not folder.is_relative_to(root)]
    plan = {
        "the C files or their headers": content_hash([root, *outside]),
        "--only": xxhash.xxh3_128_hexdigest(json.dumps(names).encode()) if only else None,
        "--cflags": [flag.removeprefix(str(root)) for flag in flags],
        "--opt": toolchain.levels,
        "--func0": bool(func0),
        "--timeout": float(timeout),
        "the compiler": _version(compiler),
        "objdump": _version("objdump"),
    }

    state = BuildState(output, plan)
    with state.lock():
        if finished := state.prepare(overwrite):
            return msgspec.structs.replace(finished, files_resumed=len(names))
        size = min(max(len(names) // 100, 1), _MOST_FILES_IN_A_PART)
        parts = [(state.part(at), names[at : at + size]) for at in range(0, len(names), size)]
        tasks = [part for part in parts if not part[0].exists()]
        left = sum(len(files) for _, files in tasks)
        with progress("Compiling", left, "files") as advance:
            body = _CompilePart(toolchain, root)
            for _ in run_tasks(
                body, tasks, workers=workers, executor=executor, on_progress=advance
            ):
                pass
        return state.finish([path for path, _ in parts], len(names), len(names) - left)


def _levels(opt: Sequence[str] | None) -> list[str]:
    words = (opt if isinstance(opt, str) else ",".join(opt or LEVELS)).split(",")
    levels = {"O" + word.strip().lstrip("-Oo") for word in words}
    for level in levels:
        require_choice("--opt", level, (*LEVELS, "Os"))
    return sorted(levels)


def _version(program: str) -> str:
    return run_program([program, "--version"], timeout=60, failure="no version").partition("\n")[0]
