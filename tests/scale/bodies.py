"""Task bodies, in a module that workers can import."""

import os


def die(task, advance):
    os._exit(3)
