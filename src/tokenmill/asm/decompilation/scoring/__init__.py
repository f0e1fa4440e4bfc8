"""Judge the C that a model has written. All of it is compiled and run in a sandbox.

A benchmark's task has a test, so its answer is executed:

    benchmark_score    judges a benchmark's tasks, and sums up the verdicts by optimization level
    execution          compiles one answer with its task's test, and runs it

A record of `asm build` has no test, so its answer is compiled and compared with the original:

    corpus_score       checks the records against their sources, and sums up the verdicts
    recompilation      judges one answer, with the three modules below
    function_site      puts the answer in place of the function in its source file
    source_copy        compiles that file in the sandbox, from a copy of it and its headers
    object_comparison  compares the function's code in the two object files

Both use:

    answer_text        takes the C out of an answer that has Markdown or reasoning, and edits it
    hidden_assembly    finds the ways in which C can hand instructions to the assembler
    sandbox            runs a shell script under bubblewrap, with limits
    toolchain          finds the compiler, and checks that it starts in the sandbox
    tallies            groups the verdicts by level, and counts their results
    intervals          confidence intervals for the rates
"""
