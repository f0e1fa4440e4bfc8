"""Judge a model's answer with no source and no tests, by compiling it and comparing the code.

`decompile run` uses the verdicts to choose among a function's samples. Nothing is executed.

    judge            the steps that lead to a verdict. Start here.
    build_flags      the optimization levels and flags that could have made the input's listing
    answer_compiler  compiles an answer on its own, in the sandbox
    similarity       puts two listings in a comparable form, and measures how close they are
    definitions      checks the helpers and variables that an answer defines against the binary
"""
