"""The commands for plain text: `pretrain`, `count` and `split`.

All three read records through `tokenmill.sources`, and run on `build.sharded_runner`.

`pretrain` turns each record's text into one document, which `tokenmill.build` then packs:
    pretrain        the public function
    resolve         work out the tokenizer, the EOS and the reading options from the arguments
    fields          take a record's text from its fields
    encoder         encode a batch of texts, and add the BOS and EOS
    spelt_tokens    find the texts that spell a special token
    warnings        warn of those, of unknown tokens, and of a very long plain text
    code/           the encoder for `--fim` and `--join-by`

`count` runs the encoder of `pretrain` or `sft`, and keeps only the lengths:
    count           the public function
    count_shard     what a worker does: draw a sample of a shard's records, and encode it
    count_estimate  scale the sample up to the whole input
    lengths         percentiles, a histogram, and how the documents would fit in rows
    count_summary   the result, and how it is printed

`split` cuts long texts into pieces within a token limit, and writes JSON Lines:
    split           the public functions
    split_shard     what a worker does: cut a shard's records, and write their lines
    chunk           find the pieces of one text
    lockstep        batch the tokenizer calls that `chunk` makes for different texts
    boundaries      find a natural place for a cut
    pieces          write a record or its pieces as JSON
    split_summary   the result, and how it is printed
"""
