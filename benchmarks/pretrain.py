"""Time `tokenmill pretrain` beside gigatoken, and measure how much of each run uses one core.

    python benchmarks/pretrain.py CORPUS GPT2 QWEN3 [--large FILE] [--others TOKENIZER...]

From CORPUS it makes these inputs:

    one line        a single short document, which shows the cost of starting
    zstd, Parquet   the same records in those formats
    eight copies    one file with CORPUS eight times over
    lines           each line of its texts that is not blank as a document, three times over

For each row, tokenmill first runs once to fill its cache of tokenizers. Then it and its peer run in
turn as whole processes, and the median of each is reported. The share of the time on one core and
the memory of the largest worker come from one further run, so that watching slows no timed run.
`parallelism.py` explains how those are measured.

The times on 16 and 64 cores are projections by Amdahl's law. `--simulate` adds a more cautious
projection, from really running that many workers on the cores that there are. It includes what each
worker must load for itself, and work that only a few cores can share. It needs their memory too.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet
from measure import TOKENMILL, measure, median
from parallelism import amdahl_seconds, watch

from tokenmill.core.atomic import atomic_file
from tokenmill.sources.archives import zstd

PEERS = Path(__file__).with_name("pretrain_peers.py")
CORES = len(os.sched_getaffinity(0))
PROJECTED_CORES = (16, 64)
RECORDS_PER_ROW_GROUP = 1000


def write_one_line(corpus, file):
    """Write a single short document."""
    file.write(b'{"text": "One line."}\n')


def write_zstd(corpus, file):
    """Write `corpus` compressed as one zstd frame."""
    file.write(zstd.compress(corpus.read_bytes()))


def write_parquet(corpus, file):
    """Write the records of `corpus` as Parquet."""
    records = [json.loads(line) for line in corpus.read_bytes().splitlines()]
    table = pyarrow.Table.from_pylist(records)
    pyarrow.parquet.write_table(table, file, row_group_size=RECORDS_PER_ROW_GROUP)


def write_eight_copies(corpus, file):
    """Write `corpus` eight times over."""
    for _ in range(8):
        with corpus.open("rb") as original:
            shutil.copyfileobj(original, file)


def write_lines(corpus, file):
    """Write a record for each line of the texts in `corpus` that is not blank, three times over."""
    records = []
    for record in corpus.read_bytes().splitlines():
        for line in json.loads(record)["text"].split("\n"):
            if line.strip():
                records.append(json.dumps({"text": line}, ensure_ascii=False).encode() + b"\n")
    for _ in range(3):
        file.writelines(records)


# The inputs that are made from the corpus: the name of each file, and the function that writes it.
DERIVED_INPUTS = {
    "one line": ("one-line.jsonl", write_one_line),
    "zstd": ("corpus.jsonl.zst", write_zstd),
    "Parquet": ("corpus.parquet", write_parquet),
    "eight copies": ("eight-copies.jsonl", write_eight_copies),
    "lines": ("lines-three-times.jsonl", write_lines),
}


class Row(NamedTuple):
    """One comparison.

    Attributes:
        input_name: "corpus", "large", or a key of `DERIVED_INPUTS`.
        tokenizer: The tokenizer's folder.
        peer: "gigatoken", "datatrove", or "Qwen3" for tokenmill itself with that tokenizer.
    """

    input_name: str
    tokenizer: Path
    peer: str = "gigatoken"

    @property
    def label(self):
        return f"{self.input_name}, {self.tokenizer.name}, beside {self.peer}"


def chosen_rows(arguments):
    """Return the rows that the command line asks for."""
    both = (arguments.gpt2, arguments.qwen3)
    rows = [Row(name, tokenizer) for name in ("one line", "corpus") for tokenizer in both]
    rows += [Row(name, arguments.qwen3) for name in ("zstd", "Parquet", "eight copies", "lines")]
    if arguments.large:
        rows += [Row("large", tokenizer) for tokenizer in both]
    rows += [Row("corpus", tokenizer, "Qwen3") for tokenizer in arguments.others]
    if arguments.datatrove:
        rows += [Row("corpus", tokenizer, "datatrove") for tokenizer in both]
    return [row for row in rows if any(text in row.label for text in arguments.only)]


def input_file(name, arguments, folder):
    """Return the path of the input `name`, making it in `folder` if it is not there yet."""
    if name == "corpus":
        return arguments.corpus
    if name == "large":
        return arguments.large
    file_name, write = DERIVED_INPUTS[name]
    path = folder / file_name
    if not path.exists():
        with atomic_file(path) as file:
            write(arguments.corpus, file)
        os.sync()  # or the writing to disk would go on during the timed runs
    return path


def with_new_output(run, command):
    """Return `run(command)`, with an empty folder added as the command's last argument."""
    with tempfile.TemporaryDirectory() as output:
        return run([*command, output])


def pretrain_command(file, tokenizer, workers=CORES):
    """Return tokenmill's command line, all but the output folder at its end."""
    options = ["--pack", "best-fit", "--workers", workers, "--json"]
    return [*TOKENMILL, "pretrain", file, "-t", tokenizer, *options, "-o"]


def time_datatrove(corpus, tokenizer, python):
    """Time datatrove in the interpreter `python`, with `corpus` divided into two files."""
    with tempfile.TemporaryDirectory() as halves:
        lines = corpus.read_bytes().splitlines(keepends=True)
        for half in range(2):
            Path(halves, f"{half}.jsonl").write_bytes(b"".join(lines[half::2]))
        command = [python, PEERS, "datatrove", halves, tokenizer / "tokenizer.json"]
        return with_new_output(measure, command)


def time_peer(row, file, arguments):
    """Run the peer of `row` on `file` once, and return the measurement."""
    if row.peer == "datatrove":
        return time_datatrove(file, row.tokenizer, arguments.datatrove)
    if row.peer == "Qwen3":
        return with_new_output(measure, pretrain_command(file, arguments.qwen3))
    command = [sys.executable, PEERS, "gigatoken", file, row.tokenizer / "tokenizer.json"]
    return with_new_output(measure, command)


def report_ratio(row, file, arguments):
    """Time tokenmill and the peer of `row` in turn, print both, and return tokenmill's seconds."""
    time_tokenmill = partial(with_new_output, measure, pretrain_command(file, row.tokenizer))
    summary = json.loads(time_tokenmill().output)
    documents = sum(split["documents"] for split in summary["splits"].values())
    megabytes = file.stat().st_size / 1e6
    print(f"{row.label}: {megabytes:,.0f} MB, {documents:,} documents, on {summary['engine']}")

    own_runs = []
    peer_runs = []
    for _ in range(1 if row.peer == "datatrove" else arguments.runs):
        own_runs.append(time_tokenmill())
        peer_runs.append(time_peer(row, file, arguments))
    own = median(own_runs)
    peer = median(peer_runs)
    print(f"  {'tokenmill':10} {own}")
    print(f"  {row.peer:10} {peer}")
    print(f"  ratio {own.seconds / peer.seconds:.2f}")
    return own.seconds


def report_scaling(row, file, seconds, arguments):
    """Print the share of tokenmill's run on one core, and its projected times on more cores.

    `seconds` is the time that the run takes on this machine when it is not watched.
    """
    command = pretrain_command(file, row.tokenizer)
    watched = with_new_output(watch, command)
    serial_share = watched.serial_share
    print(f"  largest worker {watched.largest_process_megabytes:.0f} MB")
    print(f"  on one core {serial_share:.1%}, which is {serial_share * seconds:.2f} s")

    for cores in PROJECTED_CORES:
        projection = f"{amdahl_seconds(seconds, serial_share, CORES, cores):.2f} s by Amdahl's law"
        if arguments.simulate:
            activity = with_new_output(watch, pretrain_command(file, row.tokenizer, cores))
            projection += f", {activity.seconds_with_a_core_for_each_thread():.2f} s simulated"
        print(f"  projected for {cores} cores: {projection}")


def parse_arguments():
    """Return the command line's arguments."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path, help="JSON Lines with a text field")
    parser.add_argument("gpt2", type=Path, help="a folder with GPT-2's tokenizer")
    parser.add_argument("qwen3", type=Path, help="a folder with Qwen3's tokenizer")
    parser.add_argument("--large", type=Path, help="1 GB or more of JSON Lines, such as Linux")
    parser.add_argument(
        "--others", type=Path, nargs="+", default=[], help="tokenizers to time beside Qwen3"
    )
    parser.add_argument("--datatrove", metavar="PYTHON", help="a Python that has datatrove")
    parser.add_argument("--runs", type=int, default=3, help="datatrove always runs once")
    parser.add_argument("--forms", type=Path, help="a folder that keeps this corpus's other forms")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="run the rows whose label has one of these texts"
    )
    parser.add_argument("--simulate", action="store_true", help="also run 16 and 64 workers")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        for row in chosen_rows(arguments):
            file = input_file(row.input_name, arguments, arguments.forms or Path(scratch))
            seconds = report_ratio(row, file, arguments)
            if row.peer == "gigatoken":
                report_scaling(row, file, seconds, arguments)


if __name__ == "__main__":
    main()
