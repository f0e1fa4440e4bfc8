"""`tokenmill inspect`: show a dataset, how it was made, its rows, or a training step's batch.

    inspect         the public function, which gathers what is shown
    result          the types of its result

What it finds out:
    rows            decode rows into tokens with their text
    text_lines      find which lines of its file or record a piece of a row has
    order           find the rows of a training step, for a loader or a run of `model train`
    steps           list a step's pieces, and add up their tokens
    provenance      the dataset's inputs, its BOS and EOS, and the command that builds it again
    input_changes   what has changed since then in the files that this command reads
    older_releases  infer that command for a dataset whose release did not record it

How it shows that:
    text            as terminal output
    page            as an HTML page
    step_views      both of those for `--step`
"""
