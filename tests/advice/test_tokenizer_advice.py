"""Advice about training, extending and converting tokenizers."""

from advice.cases import Case, for_each

import tokenmill
from tokenmill.tokenizer.auto_tokenizer import AutoTokenizerError


def load(summary):
    return tokenmill.Tokenizer.load(summary["output"])


def has_size(size):
    return lambda summary: load(summary).vocab_size == size


def is_extended(summary):
    return load(summary).vocab_size > 330


def merges_ab(summary):
    return load(summary).encode("ab") == [256]


def starts_with_bos(summary):
    documents = tokenmill.open_dataset(summary["output"]).documents()
    return {document.ids[0] for document in documents} == {0}


TRAIN = "tokenizer train texts.jsonl -o out --kind bpe"
SENTENCEPIECE = "tokenizer train texts.jsonl -o out --kind sentencepiece"
EXTEND = "tokenizer extend {} lines.txt -o out --new-tokens 5 --no-check-transformers"
EXTEND_TINY = EXTEND.format("tok")
CONVERT = "tokenizer convert ranks.tiktoken -o out"

CASES = [
    Case(
        f"{TRAIN} --vocab-size 5000",
        r"has only (\d+) of the .* lower (--vocab-size)",
        "{1} {0}",
        lambda summary: 256 < load(summary).vocab_size < 1000,
    ),
    Case(
        f"{SENTENCEPIECE} --vocab-size 270",
        r"(--vocab-size) must be at least (\d+) to hold",
        "{0} {1}",
        lambda summary: load(summary).decode(load(summary).encode("a red fox")) == "a red fox",
    ),
    Case(
        f"{SENTENCEPIECE} --vocab-size 320 --max-lines 50",
        r"of (\d+) lines; (--max-lines) sets how many",
        "{1} {0}",
        has_size(320),
    ),
    Case(
        f"{TRAIN} --vocab-size 270 --model-type unigram",
        r"(--model-type) is for --kind sentencepiece only\. Leave it out",
        "without {0}",
        has_size(270),
    ),
    Case(
        f"{TRAIN} --kind chars --vocab-size 20",
        r"rare characters do not fit in (--vocab-size)",
        "without {0}",
        lambda summary: load(summary).decode(load(summary).encode("🦉")) == "🦉",
    ),
    Case(
        f"{TRAIN} --vocab-size 270 --special x",
        r"two characters or more, such as (\S+)\.",
        f"{TRAIN} --vocab-size 270 --special {{0}}",
        lambda summary: "<|im_start|>" in load(summary).special_tokens,
    ),
    Case(
        f"{EXTEND_TINY} --special x",
        r"such as (\S+), and got",
        f"{EXTEND_TINY} --special {{0}}",
        lambda summary: "<|asm|>" in load(summary).special_tokens,
    ),
    Case(
        f"{EXTEND_TINY} --portable", r"or (--line-pattern) REGEX; ('.*?')", "{0} {1}", is_extended
    ),
    Case(
        f"{EXTEND_TINY} --line-pattern load",
        r"(--line-pattern) has to match a whole line; it may need (\S+) at its end",
        "{0} load{1}",
        is_extended,
    ),
    Case(
        f"{EXTEND_TINY} --domain asm --line-pattern load.*",
        r"(--domain) brings its own line pattern\. Give only one",
        "without {0}",
        is_extended,
    ),
    Case(
        f"{EXTEND_TINY} --keep-constants",
        r"name them with (--keep-pattern) REGEX, such as ('.*?')",
        f"{EXTEND_TINY} {{0}} {{1}}",
        lambda summary: len(load(summary).encode("11")) == 2 and is_extended(summary),
    ),
    Case(
        f"{EXTEND.format('spaced-tok')} --portable --line-pattern .*",
        r"Extend it without (--portable), --domain and (--line-pattern)",
        "without {0} {1}",
        is_extended,
    ),
    Case(
        f"{EXTEND.format('punctuation-tok')} --line-pattern .*",
        r"Extend it without --domain and (--line-pattern)",
        "without {0}",
        is_extended,
    ),
    Case(
        f"{EXTEND_TINY.replace('lines.txt', 'texts.jsonl')} --val 0",
        r"No text was held out.*raise (--val)",
        "{0} 0.3",
        lambda summary: summary["held_out"]["tokens"] <= summary["held_out"]["base_tokens"],
    ),
    Case(
        "tokenizer merge tok chat-tok -o out",
        r"run: (tokenmill tokenizer extend) BASE INPUT -o DIR (--new-tokens) N",
        "{0} tok lines.txt -o fixed {1} 5 --no-check-transformers",
        has_size(335),
    ),
    Case(
        f"{EXTEND_TINY} --domain asm",
        r"for another form, use (--line-pattern)",
        f"{EXTEND_TINY} {{0}} load.*",
        is_extended,
    ),
    Case(
        "tokenizer train rare.txt -o out --kind sentencepiece --vocab-size 290 "
        "--character-coverage 1",
        r"or lower (--character-coverage)",
        "{0} 0.98",
        has_size(290),
    ),
    *(
        Case(
            f"tokenizer train texts.jsonl -o out --kind chars {option}",
            r"(--[a-z-]+) has no effect with --kind chars",
            "without {0}",
            lambda summary: len(load(summary).encode("a red fox")) == 9,
        )
        for option in ("--split-digits", "--sample-mb 5", "--seed 5")
    ),
    *(
        Case(
            f"{command} --sample-mb 0.1",
            r"and sampled [\d,]+; (--sample-mb) sets how much",
            "{0} 1",
            lambda summary: summary["bytes_sampled"] == summary["bytes_read"],
        )
        for command in (
            "tokenizer train slots.jsonl -o out --kind bpe --vocab-size 270",
            EXTEND_TINY.replace("lines.txt", "slots.jsonl"),
        )
    ),
    Case(
        f"{EXTEND_TINY} --line-pattern load.*",
        r"llama\.cpp will not.*Extend with (--portable) to serve it there",
        "{0}",
        lambda summary: summary["serving"]["llama_cpp"]["verdict"] != "no" and is_extended(summary),
    ),
    Case(
        "tokenizer extend tok numbers.jsonl -o out --new-tokens 1 --no-check-transformers "
        r"--keep-pattern '(?<=id=)\d+' --val 0.5 --seed 2",
        r"overlaps text that .* should keep unchanged.*or use (--keep-digits)",
        "{0}",
        lambda summary: len(load(summary).encode("77")) == 2 and is_extended(summary),
    ),
    Case(
        "pretrain texts.jsonl -t no-bos-tok -o out",
        r"No BOS is put.*give (--bos) TOKEN to `pretrain`",
        "{0} <s>",
        starts_with_bos,
    ),
    Case(
        "pretrain texts.jsonl -t no-bos-tok -o out",
        r"No BOS is put.*give (--bos) TOKEN to .* `(tokenizer convert)`",
        "{1} no-bos-tok -o new {0} <s> && pretrain texts.jsonl -t new -o fixed",
        starts_with_bos,
    ),
    Case(CONVERT, r"Pass (--pattern) with one of (\w+),", "{0} {1}", merges_ab),
    Case(f"{CONVERT} --pattern gpt9", r"(--pattern) gpt9 is none of (\w+),", "{0} {1}", merges_ab),
    Case(f"{CONVERT} --pattern (", r"(--pattern) is neither.* one of (\w+),", "{0} {1}", merges_ab),
    Case(
        "count texts.jsonl -t ranks.tiktoken",
        r"Run: (tokenmill tokenizer convert \S+) -o DIR (--pattern) NAME",
        "{0} -o fixed {1} gpt2",
        merges_ab,
    ),
    Case(
        "tokenizer convert tok -o out --pattern gpt2",
        r"(--pattern) is only for a rank file, or a vocabulary with merges.*Leave it out",
        "without {0}",
        has_size(330),
    ),
    Case(
        "tokenizer convert tok -o out --special <x>",
        r"(--special) goes with --pattern\. Leave it out",
        "without {0}",
        has_size(330),
    ),
]


@for_each(CASES)
def test_the_advice_works(user, case):
    user.follow(case)


def test_a_broken_transformers_can_be_skipped(user, monkeypatch):
    def fail(*arguments, **options):
        raise AutoTokenizerError("it cannot be imported")

    monkeypatch.setattr("tokenmill.vocab.extension.checks.encode_with_auto_tokenizer", fail)
    command = "tokenizer extend tok lines.txt -o out --new-tokens 5 --check-transformers"
    user.follow(Case(command, r"pass (--no-check-transformers)", "{0}", has_size(335)))
