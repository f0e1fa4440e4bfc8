"""A run that is killed, interrupted or out of space resumes to the same bytes, also on Ray."""

import errno
import functools
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from corpora import data_bytes, sentences, write_texts
from helpers import write_jsonl
from self_signal import signal_after_first_shard

import tokenmill
from tokenmill import TokenmillError
from tokenmill.build.shard_writer import ShardWriter
from tokenmill.core.errors import WorkerDied
from tokenmill.runner.executor import Workers, run_tasks

# The real command, with shards small enough that a small file has many.
SCRIPT = """
import os; os.environ["OPENBLAS_NUM_THREADS"] = "1"
import tokenmill.sources.plan as plan; plan.SMALLEST_SHARD = 60_000
{setup}
from tokenmill.cli import main; main()
"""
KINDS = ["pretrain", "sft", "split"]


class Job:
    """A `pretrain`, `sft` or `split` command line, to be run as a process any number of times.

    The kind `code` is `pretrain` with `--join-by` and `--fim`.

    Attributes:
        seconds: How long an uninterrupted run takes.
        expected: The digests of the files that an uninterrupted run writes.
    """

    def __init__(self, kind, folder, tiny):
        """Write the input in `folder`, and run the command `kind` once without interruption."""
        # With duplicates, and with empty texts to reject.
        texts = sentences(15_000) + sentences(50) + [""] * 30
        random.Random(0).shuffle(texts)
        if kind == "sft":
            records = [{"prompt": text, "completion": text[:9]} for text in texts]
            source = write_jsonl(folder / "a.jsonl", records)
        elif kind == "code":
            records = [{"text": x, "repo": n // 700, "path": f"{n}.c"} for n, x in enumerate(texts)]
            source = write_jsonl(folder / "a.jsonl", records)
        else:
            source = write_texts(folder / "a.jsonl", texts)
        options = ["--max-tokens", "48"] if kind == "split" else ["--dedup", "--pack", "best-fit"]
        command = kind
        if kind == "code":
            command = "pretrain"
            options += ["--join-by", "repo", "--fim", "0.5", "--fim-tokens", "<pad>,+,*"]
        self.arguments = [command, source, "-t", tiny, *options, "--json"]
        self.name = "out.jsonl" if kind == "split" else "out"
        started = time.monotonic()
        self.finish(folder / "unbroken")
        self.seconds = time.monotonic() - started
        self.expected = data_bytes(folder / "unbroken")

    def start(self, folder, *more, workers=2, setup="", **options):
        """Start the command with `more` arguments, writing in `folder`, and return its process.

        `setup` is Python code that the process runs first. `options` go to `Popen`.
        """
        command = [sys.executable, "-c", SCRIPT.format(setup=setup), *self.arguments]
        command += ["-o", folder / self.name, "--workers", str(workers), *more]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return psutil.Popen(command, **pipes, **options)

    def finish(self, folder, *more, **options):
        """Run the command as `start` does, check that it succeeds, and return its summary."""
        process = self.start(folder, *more, **options)
        output, errors = process.communicate(timeout=300)
        assert process.returncode == 0, errors
        return json.loads(output)

    def start_and_pause(self, folder, *more, **options):
        """Start the command, and return its main process, suspended once a shard is finished."""
        process = self.start(
            folder,
            *more,
            setup=signal_after_first_shard(signal.SIGSTOP),
            # A shell's background job ignores Ctrl-C, and the command would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **options,
        )
        _, status = os.waitpid(process.pid, os.WUNTRACED)
        assert os.WIFSTOPPED(status), process.communicate()
        return process


@pytest.fixture(scope="module")
def jobs(tiny, tmp_path_factory):
    """A function that returns the `Job` of a command, which is made only once."""

    @functools.cache
    def job_of(kind):
        return Job(kind, tmp_path_factory.mktemp(kind), tiny)

    return job_of


@pytest.fixture
def job(jobs):
    return jobs("pretrain")


@pytest.mark.parametrize("kind", KINDS)
def test_one_worker_gives_the_bytes_of_two(jobs, kind, tmp_path):
    jobs(kind).finish(tmp_path, workers=1)
    assert data_bytes(tmp_path) == jobs(kind).expected


@pytest.mark.parametrize(
    ("kind", "kills"),
    [
        ("pretrain", 2),
        *(pytest.param(kind, 10, marks=pytest.mark.slow) for kind in KINDS),
        pytest.param("code", 3, marks=pytest.mark.slow),
        *(pytest.param(kind, 50, marks=pytest.mark.exhaustive) for kind in (*KINDS, "code")),
    ],
)
def test_a_kill_at_any_moment_resumes_to_the_same_bytes(jobs, kind, kills, tmp_path):
    job = jobs(kind)
    chance = random.Random(kills)
    killed = 0
    seconds = job.seconds
    for attempt in range(10 * kills):
        folder = tmp_path / str(attempt)
        process = job.start(folder)
        time.sleep(chance.uniform(0.2, 1) * seconds)
        process.kill()
        process.communicate()  # returns only when the workers, which share its pipe, are gone too
        if process.returncode != 0:
            killed += 1
        else:
            seconds *= 0.9  # The run that was timed may have been an unusually slow one.
        if (folder / "out/manifest.json").exists():
            tokenmill.verify(folder / "out")
        # A run resumes both with and without --overwrite.
        flags = ["--overwrite"] if attempt % 2 else []
        job.finish(folder, *flags)
        assert data_bytes(folder) == job.expected, attempt
        if killed == kills:
            return
    pytest.fail("the runs ended before they could be killed")


def test_ctrl_c_keeps_finished_shards_and_other_runs_keep_out(job, tmp_path):
    process = job.start_and_pause(tmp_path)
    second = job.start(tmp_path, "--overwrite", "--seed", "1")
    assert "Another run is writing" in second.communicate()[1]
    process.send_signal(signal.SIGINT)
    process.resume()
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130

    assert "--seed was 0" in job.start(tmp_path, "--seed", "1").communicate()[1]
    assert job.finish(tmp_path)["resumed_shards"] >= 1
    assert data_bytes(tmp_path) == job.expected


def test_a_dead_worker_is_replaced(job, tmp_path):
    process = job.start_and_pause(tmp_path)
    for worker in process.children():
        worker.kill()
    process.resume()
    assert "A worker died" in process.communicate(timeout=120)[1]
    assert data_bytes(tmp_path) == job.expected


def test_a_task_that_always_kills_its_worker_ends_the_run():
    from scale.bodies import die

    with pytest.raises(WorkerDied, match="fewer --workers"):
        list(run_tasks(die, [1, 2], Workers(2)))


@pytest.mark.parametrize("largest_file", [20_000, 200_000])
def test_a_full_disk_is_a_clear_error_and_resumes(job, tmp_path, largest_file):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))

    process = job.start(tmp_path, preexec_fn=limit)
    errors = process.communicate()[1]
    assert process.returncode == 1
    assert os.strerror(errno.EFBIG) in errors and "Traceback" not in errors
    assert str(tmp_path / "out") in errors
    job.finish(tmp_path)
    assert data_bytes(tmp_path) == job.expected


def test_a_changed_input_or_a_damaged_shard_is_never_reused(
    tiny, tmp_path, small_shards, monkeypatch
):
    source = write_texts(tmp_path / "a.jsonl", sentences(200))
    whole = source.read_bytes()

    def build(name):
        return tokenmill.pretrain(source, tiny, tmp_path / name, workers=1)

    def full_at_the_fourth(*arguments, **options):
        if len(list(tmp_path.rglob("*.receipt"))) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        return ShardWriter(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("tokenmill.build.encoder.ShardWriter", full_at_the_fourth)
        build("out")
    times = source.stat()
    source.write_bytes(whole.replace(b"red", b"rod", 1))
    os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(TokenmillError, match=r"a\.jsonl has changed"):
        build("out")
    source.write_bytes(whole)
    shard = next(tmp_path.rglob("*.ids"))
    shard.write_bytes(bytes(shard.stat().st_size))
    assert build("out").resumed_shards == 2
    build("unbroken")
    assert data_bytes(tmp_path / "out") == data_bytes(tmp_path / "unbroken")


@pytest.mark.slow
def test_ray_gives_the_same_bytes_and_survives_a_killed_worker(jobs, tmp_path, ray_environment):
    job = jobs("pretrain")
    process = job.start_and_pause(tmp_path, "--executor", "ray", env=ray_environment)
    killed = []
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # Ray also starts short-lived helper processes.
            if "".join(child.cmdline()).startswith(("ray::_run", "ray::IDLE")):
                child.kill()
                killed.append(child)
    was_finished = (tmp_path / "out/manifest.json").exists()
    process.resume()
    errors = process.communicate(timeout=300)[1]
    assert killed
    assert not was_finished
    assert process.returncode == 0, errors
    assert data_bytes(tmp_path) == job.expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sft", "split"])
def test_ray_serves_the_other_jobs(jobs, kind, tmp_path, ray_environment):
    jobs(kind).finish(tmp_path, "--executor", "ray", env=ray_environment)
    assert data_bytes(tmp_path) == jobs(kind).expected


def errors_of_ray_task(body, environment):
    """Run a function of `bodies` as one task on a private Ray cluster, and return the stderr."""
    script = (
        f"from bodies import {body}\nfrom tokenmill.runner.executor import Workers, run_tasks\n"
        f"list(run_tasks({body}, [60], Workers(1, 'ray')))"
    )
    import_paths = [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]
    environment = environment | {"PYTHONPATH": os.pathsep.join(filter(None, import_paths))}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=150
    )
    return done.stderr


@pytest.mark.slow
def test_ray_gives_up_on_a_task_that_its_memory_monitor_keeps_killing(ray_environment):
    monitor = {"RAY_memory_usage_threshold": "0.001", "RAY_min_memory_free_bytes": "-1"}
    assert "A worker died 3 times" in errors_of_ray_task("sleep", ray_environment | monitor)


@pytest.mark.slow
def test_another_error_of_ray_is_shown_and_not_blamed_on_memory(ray_environment):
    errors = errors_of_ray_task("return_unloadable", ray_environment)
    _, _, message = errors.partition("TransientError: Ray failed 3 times")
    assert "the real cause" in message, errors
    assert "A worker died" not in errors
