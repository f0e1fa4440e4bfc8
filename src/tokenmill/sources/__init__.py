"""Find input files, divide them into shards, and read their records.

Input moves through three steps:

1. Find. `find` turns the user's argument into a list of `InputFile` (`input_file`).
   `arguments` tells paths from Python objects, and `local` and `remote/` list folders and globs.
   `selection` chooses among their files, with `splits` for Hugging Face data sets and
   `stored_datasets` for tokenmill's own. `source_trees` lists `code:DIR`, with `git`. Input that
   can be read only once (`pipes`, `objects`, some URLs) is first copied to a temporary file in a
   `spool`. `versions` hashes the files, for the identity of a job.
2. Plan. `plan` divides the files into shards. A shard is a list of `Part`s, each of which is a
   whole file or a range of one. `unpacking` lets several workers share one compressed file.
3. Read. `reader.ShardReader` yields one shard's `Record`s (`records`) in batches. `archives`
   decompresses each file, `streams` decodes it, and one of the `formats/` parses it as `options`
   say, within the `limits`. `paths` looks up nested fields, and `json_cells` parses those that hold
   JSON as text. `expressions` evaluates `--where` and templates over a record's fields, in a
   `record_sandbox` where strings are `cells`.

Every record is kept, rejected or left out. `accounting` counts and lists them, and `rules`
decides whether the rejected ones fail the command. `guesses` lists every guess that these steps
make, and words them for summaries. `corpus.Corpus` does all of this in one process, for the
commands that need no workers.
"""
