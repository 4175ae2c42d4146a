"""Keep a forked child process from using its parent's OpenMP threads.

Those threads do not survive a fork, so a child that used them would hang or be killed.
"""

import os

import torch

_FIRST_PROCESS = os.getpid()


def use_one_thread_if_forked() -> bool:
    """Limit torch to one thread if this process is a forked child, and return whether it is.

    Call this before running a model. It is deliberately not called at the fork itself, so a child
    that never runs a model keeps its number of threads.
    """
    is_forked = os.getpid() != _FIRST_PROCESS
    if is_forked and torch.get_num_threads() > 1:
        torch.set_num_threads(1)
    return is_forked
