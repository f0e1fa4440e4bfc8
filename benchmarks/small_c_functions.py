"""A seeded generator of small C functions, each with a test, for the closed-loop demonstration."""

import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

FUNCTIONS_A_FILE = 50

_OPERATORS = ["+", "-", "*", "&", "|", "^"]
_COMPARISONS = ["<", ">", "==", "!="]

# Every pair from -24 to 24 is tried, so each constant is met from both sides.
_PAIR_TEST = """int main(void) {
    for (int a = -24; a <= 24; a++)
        for (int b = -24; b <= 24; b++) {
            assert(func0(a, b) == expected(a, b));
            assert(func0(a * 37, b * 11) == expected(a * 37, b * 11));
        }
    return 0;
}"""
_ARRAY_TEST = """int main(void) {
    int v[49];
    for (int step = 1; step < 49; step++) {
        for (int i = 0; i < 49; i++)
            v[i] = (i + 1) * step % 49 - 24;
        for (int n = 0; n <= 49; n++)
            assert(func0(v, n) == expected(v, n));
    }
    return 0;
}"""


def _constant(rng: random.Random) -> str:
    return str(rng.randint(1, 20))


def _operation(rng: random.Random, left: str, variables: list[str]) -> str:
    if rng.random() < 0.15:
        return f"{left} {rng.choice(['<<', '>>'])} {rng.randint(1, 5)}"
    others = [variable for variable in variables if variable != left]
    right = rng.choice(others) if others and rng.random() < 0.4 else _constant(rng)
    return f"{left} {rng.choice(_OPERATORS)} {right}"


def _term(rng: random.Random) -> str:
    return _operation(rng, rng.choice("ab"), ["a", "b"])


def _arithmetic(rng: random.Random) -> list[str]:
    if rng.random() < 0.5:
        return [f"return {_operation(rng, f'({_term(rng)})', ['a', 'b'])};"]
    left, right = _operation(rng, "a", []), _operation(rng, "b", [])
    return [f"return ({left}) {rng.choice(_OPERATORS)} ({right});"]


def _branch(rng: random.Random) -> list[str]:
    left, other = rng.sample("ab", 2)
    right = other if rng.random() < 0.4 else _constant(rng)
    otherwise = rng.choice([_term(rng), rng.choice("ab"), _constant(rng)])
    condition = f"{left} {rng.choice(_COMPARISONS)} {right}"
    return [f"if ({condition})", f"    return {_term(rng)};", f"return {otherwise};"]


def _loop(rng: random.Random) -> list[str]:
    update = f"s {rng.choice('+-^|')}= "
    if rng.random() < 0.5:
        body = [f"    {update}{_operation(rng, 'v[i]', [])};"]
    else:
        condition = f"v[i] {rng.choice(_COMPARISONS)} {_constant(rng)}"
        body = [f"    if ({condition})", f"        {update}{rng.choice(['v[i]', 'i'])};"]
    return [f"int s = {rng.randint(0, 9)};", "for (int i = 0; i < n; i++)", *body, "return s;"]


def functions(seed: int) -> Iterator[str]:
    """Distinct functions named `func0`: arithmetic, a branch, or a loop over an array."""
    rng = random.Random(seed)
    seen = set()
    while True:
        (kind,) = rng.choices([_arithmetic, _branch, _loop], [2, 2, 1])
        parameters = "int *v, int n" if kind is _loop else "int a, int b"
        body = "".join(f"    {line}\n" for line in kind(rng))
        if (function := f"int func0({parameters}) {{\n{body}}}") not in seen:
            seen.add(function)
            yield function


def checks_for(function: str) -> str:
    """A program that exits with 0 if `func0` agrees with `function` on thousands of inputs."""
    main = _ARRAY_TEST if "int *v" in function else _PAIR_TEST
    return f"#include <assert.h>\nstatic {function.replace('func0', 'expected')}\n{main}\n"


def write_files(source: Iterator[str], count: int, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for first in range(0, count, FUNCTIONS_A_FILE):
        batch = islice(source, min(FUNCTIONS_A_FILE, count - first))
        named = (text.replace("func0", f"f{n}") for n, text in enumerate(batch, first))
        (folder / f"{first:06}.c").write_text("\n\n".join(named) + "\n")
