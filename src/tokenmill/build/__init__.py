"""Turn records into a dataset. `pretrain`, `sft` and `preference` differ only in their encoder.

A build has two phases, which `pipeline` drives:

1. Workers tokenize the input's shards in parallel.

    sharded_runner      run a piece of work on every shard; `split`, `count` and `verify` use it too
    shard_task          what a worker does with one shard
    sizing              choose the tokenizer engine and the numbers of processes and threads
    decontamination/    leave out the records that overlap a test set
    encoder             what a command's encoder provides, and the work of writing one shard
    groups              the hash that keeps related records in one split
    shard_writer        write a shard's ids, loss mask and table of documents
    token_hashes        hash each document's ids, to recognise duplicates and leaks by
    field_tally         count the fields that were used, and those that were not

2. The driver reads only the shards' tables of documents, and lays out the rows, in threads.

    validation_split    send each document to training or validation; start here
    stored_documents    scan the tables of all shards
    assignment          which split each document is in
    dedup               drop exact duplicates
    leaks               keep equal documents in one split, or count those that are not
    joining/            with `--join-by`, first copy each repository's files into one document
    indexing            shuffle and pack a split, and write its index
    buckets             sort tables that are larger than memory

Both phases use these:

    options             the typed option groups
    output              the dataset's folder, which is replaced only once the new one is complete
    invocation          record the command that builds a dataset, for `inspect`
    summary             what a build returns, and its warnings
    hybrid_models       warn of models whose recurrent layers mix the documents of a packed row
    context_limit       say when an advised `--seq-len` is more than the model takes
    original_inputs     find a dataset's input files again, for `verify`
"""
