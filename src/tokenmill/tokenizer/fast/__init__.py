"""Encode with a fast engine, fastokens or gigatoken, and check it against the reference.

The reference is the library that defines a tokenizer's ids. The fast engines support only part of
what a tokenizer.json can say, so a tokenizer is first rewritten into equivalent forms for them:

    fast_spec: `FastSpec`, one such form, and `Workload`, which decides the engine.
    candidates: Lists a tokenizer's forms, fastest first.
    for_fastokens, for_gigatoken: Make the forms for each engine.
    single_regex: Replaces several pre-tokenizer stages by one pattern.
    punctuation_swap: Makes gigatoken cut source code into words that repeat more often.

A batch of texts then passes down through four layers, and its ids come back up:

    checked_engine: Picks the first form that passes the probes, and samples its output. After a
        fault, it uses only the reference.
    probed_engine: Compares with the reference on probe texts, and on each new character.
    engine: Does what a form leaves to Python, and gives the reference the texts that the engine
        cannot handle.
    native: Calls the two libraries.

They are supported by:

    probes: The probe texts.
    character_set: Finds the texts in a batch that contain certain characters.
    character_verdicts: Shares the verdicts on new characters among workers and runs.
    word_cache: Decides how much memory gigatoken's cache of words may take.
    report: `EngineReport`, which says what encoded how much.
"""
