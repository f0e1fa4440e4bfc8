"""Count the functions of a binary that are found again once it is stripped.

    python benchmarks/stripped.py BINARY [STRIPPED]

Without STRIPPED, a copy of BINARY is stripped. A function is the same if it has the same addresses,
including those of its cold part, and the same instructions. Only the names in them may differ.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

from tokenmill.asm.corpus.disassembly.raw import raw_functions

# A jump's target is compared by its address, and an imported function by its name too.
OWN_NAME = re.compile(r"<(?![^<>]*@plt>)[^<>]*>")


def code_of(functions):
    """Map the address of each function and of each of its parts to its end and instructions."""
    code = {}
    for function in functions:
        texts = OWN_NAME.sub("<>", function.listing).split("<>:\n")[1:]
        for addresses, text in zip(function.addresses, texts, strict=True):
            code[addresses.start] = (addresses.stop, text)
    return code


def compare(binary, stripped):
    """Print how many of the symbols and of the whole functions of `binary` are in `stripped`."""
    expected = raw_functions(binary, timeout=600)
    found = raw_functions(stripped, timeout=600)
    expected_code = code_of(expected.values())
    found_code = code_of(found.values())
    same_code = {start for start, code in expected_code.items() if found_code.get(start) == code}
    found_addresses = {function.addresses for function in found.values()}
    differing = [
        name
        for name, function in expected.items()
        if function.addresses not in found_addresses
        or any(addresses.start not in same_code for addresses in function.addresses)
    ]
    same_count = len(expected) - len(differing)
    print(f"{binary.name}")
    print(f"  symbols with the same bounds and code: {len(same_code):,} of {len(expected_code):,}")
    print(f"  whole functions that are the same: {same_count:,} of {len(expected):,}", end=" ")
    print(f"({same_count / len(expected):.1%})")
    print(f"  found, but without a symbol: {len(found_code.keys() - expected_code.keys()):,}")
    for name in differing:
        parts = re.findall(r"^<(.*)>:$", expected[name].listing, re.MULTILINE)
        print(f"  differs: {', '.join(parts)}")


def main():
    """Compare the binary with its stripped copy, which is made here unless it was given."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("binary", type=Path, help="a program or a library with its symbols")
    parser.add_argument("stripped", type=Path, nargs="?", help="the same file without them")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        stripped = arguments.stripped
        if stripped is None:
            stripped = Path(scratch, "stripped")
            subprocess.run(["strip", "-o", stripped, arguments.binary], check=True)
        compare(arguments.binary, stripped)


if __name__ == "__main__":
    main()
