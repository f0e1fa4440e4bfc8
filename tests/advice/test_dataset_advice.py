"""Advice about building, cutting, mixing and exporting datasets."""

from pathlib import Path

import pytest
from advice.cases import Case, for_each
from corpora import sentences
from helpers import read_jsonl

import tokenmill


def rows(summary, split="train"):
    return list(tokenmill.open_dataset(summary["output"], split))


def documents(train=None, val=None):
    """Return a check for the numbers of documents. None stands for any number but 0."""

    def check(summary):
        counts = [summary["splits"][split]["documents"] for split in ("train", "val")]
        pairs = zip(counts, [train, val], strict=True)
        return all(count > 0 if wanted is None else count == wanted for count, wanted in pairs)

    return check


def total_documents(count):
    return lambda summary: sum(each["documents"] for each in summary["splits"].values()) == count


def left_out(count):
    return lambda summary: summary["records"]["left_out"] == count


def ends_with(token_id):
    def check(summary):
        dataset = tokenmill.open_dataset(summary["output"])
        return {document.ids[-1] for document in dataset.documents()} == {token_id}

    return check


def has_one_document_a_row(summary):
    return summary["splits"]["train"]["rows"] == summary["splits"]["train"]["documents"]


def has_pieces_of_at_most(tokens):
    def check(summary):
        tokenizer = tokenmill.Tokenizer.load(next(Path().glob("*tok")))
        pieces = read_jsonl(Path(summary["output"]))
        return max(len(tokenizer.encode(piece["text"])) for piece in pieces) < tokens

    return check


PRETRAIN = "pretrain texts.jsonl -t tok -o out"
BUILDING = [
    Case(f"{PRETRAIN} --val 0.0001", r"came out empty.*Raise --val", "--val 0.3", documents()),
    Case(f"{PRETRAIN} --val 0.0001", r"or pass (--val 0) if", "{0}", documents(60, 0)),
    Case(
        f"{PRETRAIN} --val 0.9999 --group-by one",
        r"Training came out empty.*Lower --val",
        "--val 0.0001",
        documents(60, 0),
    ),
    Case(
        "pretrain copies.jsonl -t tok -o out --val 0.3 --group-by id",
        r"(--dedup) keeps one of each",
        "{0}",
        total_documents(5),
    ),
    Case(
        "pretrain joined.txt -t tok -o out --val 0",
        r"To encode it as the EOS token, pass (--parse-special)",
        "{0}",
        lambda summary: rows(summary)[0].ids.tolist().count(1) >= 3,
    ),
    Case(
        "pretrain texts.jsonl -t turn-tok -o out", r"mostly use (--eos '.*?')", "{0}", ends_with(1)
    ),
    Case(
        "pretrain texts.jsonl -t tok -o out --eos nothing",
        r"(--eos) TOKEN \(its special tokens: ([^,]+),",
        "{0} {1}",
        ends_with(0),
    ),
    Case(
        "pretrain texts.jsonl -t tok -o own-folder",
        r"pass (--overwrite), which leaves your own files",
        "{0}",
        lambda summary: Path("own-folder/notes.txt").read_text() == "mine" and rows(summary),
    ),
    Case(
        "pretrain texts.jsonl -t tok -o own-file.jsonl",
        r"is a file\. Give (-o) a folder",
        "{0} folder",
        total_documents(60),
    ),
    Case(
        "inspect text-data --html own-file.jsonl",
        r"Give (--html) another file",
        "{0} page.html",
        lambda _: Path("page.html").exists() and Path("own-file.jsonl").read_text() == "mine",
    ),
    Case(
        "pretrain others.jsonl -t tok -o text-data",
        r"different run.*pass (--overwrite)",
        "{0}",
        lambda summary: summary["records"]["kept"] == 60 and not summary["reused"],
    ),
]

EXCLUDE = "pretrain leaked.jsonl -t tok -o out"
STOCK = "pretrain stock.jsonl -t tok -o out --exclude stock_exam.jsonl"
EXCLUDING = [
    Case(f"{EXCLUDE} --exclude-field q", r"with (--exclude)\.", "{0} exam.jsonl", left_out(1)),
    Case(
        f"{EXCLUDE} --exclude exam.jsonl --exclude-field question",
        r"Fields with text: '(\w+)'",
        f"{EXCLUDE} --exclude exam.jsonl --exclude-field {{0}}",
        left_out(1),
    ),
    Case(
        f"{EXCLUDE} --exclude exam.jsonl --exclude-field a",
        r"Check the file and (--exclude-field)",
        "{0} q",
        left_out(1),
    ),
    Case(STOCK, r"common phrase.*to match with (--exclude-field)", "{0} q", left_out(0)),
    Case(STOCK, r"common phrase.*raise (--exclude-ngram)", "{0} 16", left_out(0)),
]

SPLIT = "split texts.jsonl -t tok -o out.jsonl"
SPLITTING = [
    Case(
        "split texts.jsonl -t short-tok -o out.jsonl --max-tokens 500",
        r"pass (--max-tokens \d+), or less",
        "{0}",
        has_pieces_of_at_most(48),
    ),
    Case(
        "split chinese.txt -t tok -o out.jsonl --max-tokens 2",
        r"(--max-tokens) 2 is too small.*Raise it to (\d+) or more",
        "{0} {1}",
        has_pieces_of_at_most(4),
    ),
    Case(
        f"{SPLIT} --max-tokens 20 --reserve 20",
        r"Raise it, or lower (--reserve)",
        "{0} 5",
        has_pieces_of_at_most(15),
    ),
    Case(
        f"{SPLIT} --max-tokens 20 --file-field file",
        r"Give (--file-field) another",
        "{0} origin",
        lambda summary: read_jsonl(Path(summary["output"]))[0]["origin"] == "texts.jsonl",
    ),
    Case(
        "split texts.jsonl -t tok -o own-file.jsonl --max-tokens 20",
        r"exists\. Choose another output, or pass (--overwrite)",
        "{0}",
        has_pieces_of_at_most(20),
    ),
]

LENGTH = r"Use (--seq-len \d+) or more"
MIXING = [
    Case(
        "repack chat-data -o out --pack concat", r"Use (--pack \S+)\.", "{0}", total_documents(60)
    ),
    Case(
        "repack pair-data -o out --pack best-fit",
        r"Use (--pack \S+)\.",
        "{0}",
        has_one_document_a_row,
    ),
    Case("repack chat-data -o out --seq-len 8", LENGTH, "{0}", total_documents(60)),
    Case("repack pair-data -o out --seq-len 8", LENGTH, "{0}", total_documents(60)),
    Case(
        "mix chat-data=1x long-chat-data=1x -o out --seq-len 8", LENGTH, "{0}", total_documents(120)
    ),
    Case(
        "mix pair-data=1x long-pair-data=1x -o out --seq-len 8", LENGTH, "{0}", total_documents(120)
    ),
    Case(
        "mix text-data=1x -o out --tokens 100",
        r"so leave out (--tokens)",
        "without {0}",
        total_documents(60),
    ),
    Case(
        "mix text-data=1x other-data=1 -o out --tokens 100",
        r"leaves nothing of (--tokens) 100 for the others\. Raise it",
        "{0} 5000",
        lambda summary: all(source["tokens"] for source in summary["sources"]),
    ),
    Case(
        "mix other-data=1 -o out --tokens 1",
        r"Raise (--tokens), or the",
        "{0} 500",
        documents(val=0),
    ),
    Case(
        "mix text-data=1 other-data=1 -o out --tokens 150",
        r"taken whole\. Raise (--tokens)",
        "{0} 6000",
        lambda summary: abs(summary["sources"][0]["share"] - 0.5) < 0.02,
    ),
]


def has_files(summary):
    return all(Path(summary["output"], name).exists() for name in summary["files"]) and (
        summary["splits"]["train"]["tokens"] > 0
    )


def export_with_validation(format):
    """Return the steps that build a dataset with a larger --val, and export that."""
    build = "pretrain others.jsonl -t tok -o new --seq-len 32 --val 0.3"
    return f"{build} && export new -o fixed --format {format}"


EXPORTING = [
    Case(
        "export pair-data -o out --format megatron",
        r"Export to (\S+) or",
        "--format {0}",
        has_files,
    ),
    Case(
        "export pair-data -o out --format megatron",
        r"Export to .* or (\S+)\.",
        "--format {0}",
        has_files,
    ),
    Case(
        "export text-data -o out --format megatron --number 1",
        r"(--number) is for --format \S+\. Leave it out",
        "without {0}",
        has_files,
    ),
    Case(
        "export text-data -o out --format megatron --number 1",
        r"--number is for (--format \S+)\.",
        "{0}",
        has_files,
    ),
    Case(
        "export text-data -o out --format datatrove --tokenizer-name a|b",
        r"without a bar or a line end with (--tokenizer-name)",
        "{0} org/name",
        lambda summary: next(Path("fixed").rglob("*.metadata")).read_text().startswith("org/name|"),
    ),
    Case(
        "export text-data -o out --format nano",
        r"For a block_size of 32, repack with (--seq-len \d+)",
        "repack text-data -o new {0} && export new -o fixed --format nano",
        lambda summary: "32" in "".join(summary["settings"]),
    ),
    Case(
        "export chat-data -o out --format nano",
        r"To avoid that, repack with (--pack none)",
        "repack chat-data -o new {0} && export new -o fixed --format nano",
        has_one_document_a_row,
    ),
    Case(
        "export chat-data -o out --format parquet",
        r"for it, repack with (--pack none)",
        "repack chat-data -o new {0} && export new -o fixed --format parquet",
        has_one_document_a_row,
    ),
    Case(
        "export unpacked-data -o out --format megatron-bridge",
        r"Repack with (--pack \S+)\.",
        "repack unpacked-data -o new {0} && export new -o fixed --format megatron-bridge",
        lambda summary: not has_one_document_a_row(summary),
    ),
    Case(
        "export two-endings -o out --format datatrove",
        r"build every source with `(pretrain)` and the same (--eos)",
        "{0} others.jsonl -t tok -o new {1} </s> && mix text-data=1x new=1x -o mixed && "
        "export mixed -o fixed --format datatrove",
        total_documents(120),
    ),
    *(
        Case(
            f"export other-data -o out --format {format}",
            rf"{problem}.*?uild with another",
            export_with_validation(format),
            documents(),
        )
        for format, problem in [
            ("megatron", "The val split is empty"),
            ("nanogpt", "nanoGPT needs more than"),
            ("litdata", "litgpt needs a full row"),
        ]
    ),
]


@for_each(BUILDING + EXCLUDING + SPLITTING + MIXING + EXPORTING)
def test_the_advice_works(user, case):
    user.follow(case)


def test_pieces_fit_their_rows_with_the_advised_reserve(user):
    user.run("split long.txt -t tok -o pieces.jsonl --max-tokens 32")
    user.follow(
        Case(
            "pretrain pieces.jsonl -t tok -o out --seq-len 32 --pack best-fit --val 0",
            r"run `(tokenmill split)` with (--reserve \d+)",
            "{0} long.txt -t tok -o new.jsonl --max-tokens 32 {1} && "
            "pretrain new.jsonl -t tok -o fixed --seq-len 32 --pack best-fit --val 0",
            lambda summary: summary["splits"]["train"]["longest_document"] == 32,
        )
    )


@pytest.mark.parametrize(
    ("advice", "rebuild"),
    [
        (r"give pretrain a (--separator)", "pretrain book.txt {0} CHAPTER"),
        (
            r"with `(tokenmill split)`",
            "{0} book.txt -t tok -o pieces.jsonl --max-tokens 32 && pretrain pieces.jsonl",
        ),
    ],
)
def test_a_book_gets_its_share_once_it_is_divided(user, advice, rebuild):
    Path("book.txt").write_text("CHAPTER".join(sentences(300)))
    user.run("pretrain book.txt -t tok -o book --seq-len 32 --val 0")
    user.follow(
        Case(
            "mix book=1 other-data=1 -o out --tokens 3000",
            rf"book has 0\.0% of the tokens.*?{advice}",
            f"{rebuild} -t tok -o divided --seq-len 32 --val 0 && "
            "mix divided=1 other-data=1 -o fixed --tokens 3000",
            lambda summary: abs(summary["sources"][0]["share"] - 0.5) < 0.02,
        )
    )


def test_another_seed_draws_a_smaller_validation_split(user):
    command = "pretrain lopsided.jsonl -t tok --val 0.2 -o out{0} --val-seed {0}"
    warned = {"pass another --val-seed" in user.read(command.format(seed)) for seed in range(12)}
    assert warned == {True, False}


def test_a_damaged_manifest_is_replaced(user):
    user.run(PRETRAIN)
    manifest = Path("out/manifest.json")
    manifest.write_bytes(manifest.read_bytes()[:200])
    user.follow(Case(PRETRAIN, r"To replace it, pass (--overwrite)", "{0}", total_documents(60)))


def test_a_dataset_verifies_without_its_input(user):
    user.run("verify text-data")
    Path("texts.jsonl").unlink()
    message = r"or verify without (--retokenize)"
    user.follow(
        Case(
            "verify text-data --retokenize", message, "without {0}", lambda s: s["documents"] == 60
        )
    )
