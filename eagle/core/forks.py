"""OpenMP's threads do not survive a fork. A child that used them would hang, or be killed."""

import os

import torch

_FIRST_PROCESS = os.getpid()


def use_one_thread_if_forked() -> bool:
    """Call this before any work of ours. A child that never decodes keeps its threads."""
    is_forked = os.getpid() != _FIRST_PROCESS
    if is_forked and torch.get_num_threads() > 1:
        torch.set_num_threads(1)
    return is_forked
