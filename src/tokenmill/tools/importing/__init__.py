"""`tokenmill import`: make a dataset from token ids that another tool has written.

It is an ordinary build (`tokenmill.build`), whose encoder copies ids instead of computing them. A
binary file of ids is read as records too, one for each document.

    command       the public function; start here
    finding       find the input files, and the validation files among them
    sidecars      the names of the indexes and loss masks that belong to a file of ids
    layouts       recognise a file's format, and check its header against its size
    stored_ids    an array in a file, and where its documents end according to an index
    token_files   divide a file of ids among workers, and read its documents
    columns       read the documents of a record with `input_ids`
    encoder       check the ids' range, and batch the documents for the shard writer
    sample_check  warn if the ids do not look like the tokenizer's
    eos_check     warn if the documents end in another token than the EOS
"""
