"""Make a command send itself a signal when its first shard is finished.

A test that watched for that moment from outside would race the command, which may end first.
"""

_SCRIPT = """
import os
from contextlib import closing

from tokenmill.runner import receipts

run_tasks = receipts.run_tasks

def run_tasks_and_signal(*arguments):
    receipts.run_tasks = run_tasks  # A command may run tasks again, and must signal only once.
    with closing(run_tasks(*arguments)) as outcomes:
        yield next(outcomes)
        os.kill(os.getpid(), {signal_number})
        yield from outcomes

receipts.run_tasks = run_tasks_and_signal
"""


def signal_after_first_shard(signal_number):
    """Return Python code that makes its process get this signal after the first finished shard.

    The code must run in the command's own process, before the command starts.
    """
    return _SCRIPT.format(signal_number=int(signal_number))
