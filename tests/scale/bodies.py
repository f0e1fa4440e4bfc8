"""Task bodies, in a module that workers can import."""

import os
import time


def die(task, advance):
    os._exit(3)


def sleep(seconds, advance):
    time.sleep(seconds)
