"""The commands that work on finished tokens. None of them changes what it reads.

`repack` and `mix` write a new index over existing shards, so they tokenize nothing:
    repack          a new row length, packing or shuffle
    compaction      `repack --compact`: copy only the documents that rows use
    shard_selection the content of a shard's files for some of its documents
    mixing/         blend several datasets, or make the next stage of a run
    derived         what both do: link the shards, and publish the new dataset
    length_limits   `--min-tokens` and `--max-tokens`, and whether documents fit the rows

`import` makes a dataset from another tool's token ids, and is in the package `importing`.

`inspect` shows a dataset, and is in the package `inspection`.

`verify` checks a dataset:
    verify          the public function, which checks files and counts
    retokenize      build every shard again from the input, and compare
    retokenize_compacted
                    reduce such a shard to the documents that `repack --compact` kept
    retokenize_joined
                    compare the documents of `--join-by` with their files
    retokenize_runner
                    tokenize the input in a temporary folder, for both kinds of comparison
    stored_exclusions
                    leave out again the records that `--exclude` left out
"""
