"""A file's compiler flags, from `--cflags` and from `compile_commands.json`.

Paths under the root are kept relative to it, so that a corpus does not depend on where it is.
"""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from tokenmill.core.decoding import read_as_utf8
from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import warn

DATABASES = ("compile_commands.json", "build/compile_commands.json")
_FOLDERS = ("-I", "-isystem", "-iquote", "-idirafter")
_PATHS = (*_FOLDERS, "-include", "-imacros", "-isysroot", "--sysroot")
_WITH_VALUE = (*_PATHS, "-D", "-U")
# Options whose next word is theirs, and could be taken for a flag.
_SKIPS_A_WORD = ("-Xclang", "-Xlinker", "-Xassembler", "-Xpreprocessor", "-mllvm", "-include-pch")
# A database comes with the code, so only what describes the code is taken from it: nothing that
# runs a program, writes a file, or instruments the functions.
_DESCRIBES_CODE = re.compile(
    r"-std=.*|-ansi|-nostdinc|-pthread|-m.+|-f(?!plugin|pass-plugin|lto|dump|opt-info|profile|"
    r"auto-profile|test-coverage|coverage|sanitize|stack-usage|callgraph|save-|diagnostics|time-|"
    r"syntax-only|compare-debug|use-ld|module|crash|proc-stat|deps|self-test|preprocessed|"
    r"\w+-prefix-map)[\w+=,.-]+"
)


class _Entry(msgspec.Struct):
    directory: str
    file: str
    arguments: list[str] | None = None
    command: str | None = None


def _options(words: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Each flag, with its value if it is one that names a path or a macro."""
    rest = iter(words)
    for word in rest:
        option = next((each for each in _WITH_VALUE if word.startswith(each)), None)
        if word in _SKIPS_A_WORD:
            yield word, next(rest, "")
        elif option:
            yield option, word.removeprefix(option).removeprefix("=") or next(rest, "")
        else:
            yield word, None


def _from_root(path: Path, root: Path) -> str:
    path = path.resolve()
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def _words(option: str, value: str | None) -> list[str]:
    if value is None:
        return [option]
    return [option + value] if option in ("-D", "-U") else [option, value]


def parse_flags(cflags: str, root: Path) -> list[str]:
    """The words of `cflags`. A relative path is looked for in the current folder and in `root`."""
    try:
        words = shlex.split(cflags)
    except ValueError as error:
        raise TokenmillError(
            f"--cflags cannot be split into words: {error}. Close its quotes."
        ) from None
    flags = []
    for option, value in _options(words):
        if option not in _PATHS or value is None:
            flags += _words(option, value)
            continue
        exists = Path.is_dir if option in _FOLDERS else Path.exists
        found = [_from_root(path, root) for path in (Path(value), root / value) if exists(path)]
        if option in _FOLDERS and not (value and found):
            raise TokenmillError(
                f"--cflags has {option} {value}, but there is no such folder here or in {root}. "
                "Check the path."
            )
        for path in dict.fromkeys(found) if option in _FOLDERS else found[:1] or [value]:
            flags += [option, path]
    return flags


def placed_at(root: Path, flags: Sequence[str]) -> list[str]:
    """The flags with absolute paths."""
    words = []
    for option, value in _options(flags):
        # A header that is not under the root is for the compiler to find.
        if option in _PATHS and value and (root / value).exists():
            value = str(root / value)
        words += _words(option, value)
    return words


def warn_of_syntax(flags: Sequence[str]) -> None:
    if "-masm=intel" in flags:
        warn("-masm=intel does not change the listings: they are objdump's, in AT&T syntax.")


def find_database(given: str | Path | None, root: Path) -> Path | None:
    if given is None:
        return next((root / name for name in DATABASES if (root / name).is_file()), None)
    if str(given) == "none":
        return None
    path = Path(given).expanduser()
    path = path / DATABASES[0] if path.is_dir() else path
    if not path.exists():
        raise TokenmillError(
            f"--compile-commands: there is no {path}. Check the path, or leave the option out."
        )
    return path


def database_flags(path: Path, root: Path, names: Sequence[str]) -> dict[str, list[str]]:
    """The flags of those of the files `names` that a database has. A file's first entry counts."""
    try:
        entries = msgspec.json.decode(read_as_utf8(path), type=list[_Entry])
        commands = [each.arguments or shlex.split(each.command or "") for each in entries]
        for entry, command in zip(entries, commands, strict=True):
            if len(command) < 2:
                raise ValueError(f"the entry for {entry.file!r} has no command with arguments")
    except ValueError as error:
        raise TokenmillError(
            f"{path} is not a compilation database ({error}). Make it again, or pass "
            "--compile-commands none."
        ) from None
    folders = [path.absolute().parent / each.directory for each in entries]
    files = [os.path.normpath(at / each.file) for at, each in zip(folders, entries, strict=True)]
    wanted = {os.path.realpath(root / name): name for name in names}
    then = root if any(os.path.realpath(f) in wanted for f in files) else _old_root(files, names)

    def now(place: str | Path) -> Path:
        place = Path(os.path.normpath(place))
        return root / place.relative_to(then) if then and place.is_relative_to(then) else place

    found: dict[str, list[str]] = {}
    for file, folder, command in zip(files, folders, commands, strict=True):
        name = wanted.get(os.path.realpath(now(file)))
        if name is None or name in found:
            continue
        found[name] = []
        for option, value in _options(command[1:]):
            if option in _PATHS and value:
                is_there = option in _FOLDERS or now(folder / value).exists()
                found[name] += [
                    option,
                    _from_root(now(folder / value), root) if is_there else value,
                ]
            elif option in ("-D", "-U") or (value is None and _DESCRIBES_CODE.fullmatch(option)):
                found[name] += _words(option, value)
    if not found:
        warn(
            f"{path} has none of the files that are compiled, so it gives no flags. "
            "Make it for this folder, or give the flags with --cflags."
        )
    return found


def _old_root(files: list[str], names: Sequence[str]) -> Path | None:
    """Where the root was when a database was made elsewhere: where most of its files then are."""
    known = set(names)
    roots = Counter(
        folder
        for file in map(Path, files)
        if not file.exists()
        for folder in file.parents
        if str(file.relative_to(folder)) in known
    )
    return max(roots, key=lambda folder: (roots[folder], -len(folder.parts)), default=None)
