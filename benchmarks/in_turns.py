"""Measure several commands in turns, so that other load on the machine slows all of them alike."""

import tempfile

from measure import TOKENMILL, measure, median


def measure_build(*arguments, parent=None):
    """Measure a tokenmill command that writes into a new temporary folder, made inside `parent`."""
    with tempfile.TemporaryDirectory(dir=parent) as output:
        return measure([*TOKENMILL, *arguments, "-o", output])


def runs_in_turns(commands, rounds, parent=None):
    """Run all `commands` with `measure_build`, `rounds` times, and return each one's runs by name.

    `commands` maps a name to the arguments of a tokenmill command, without its output.
    """
    runs = {name: [] for name in commands}
    for _ in range(rounds):
        for name, arguments in commands.items():
            runs[name].append(measure_build(*arguments, parent=parent))
    return runs


def print_beside_baseline(runs, baseline):
    """Print the median of each name's `runs`, and its ratios to that of the name `baseline`."""
    baseline_run = median(runs[baseline])
    width = max(len(name) for name in runs)
    for name, measured in runs.items():
        run = median(measured)
        time_ratio = run.seconds / baseline_run.seconds
        cpu_ratio = run.cpu_seconds / baseline_run.cpu_seconds
        print(
            f"{name:{width}} {run}  "
            f"{time_ratio:.2f} times the time of {baseline}, {cpu_ratio:.2f} times its CPU time"
        )
