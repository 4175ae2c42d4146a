"""Run by test_deepspeed.py on two ranks. A launch is slow, so one serves every case."""

import json
import os
import signal
import sys
from pathlib import Path

import torch

from eagle.cli.main import main
from eagle.train.optimizers.deepspeed import DeepSpeedOptimizer
from eagle.train.trainer import Trainer

RANK = int(os.environ["RANK"])


def run_case(name, flags, terminate_at=None, crash_in_save=None):
    step, save = Trainer.train_step, DeepSpeedOptimizer.save

    def train_step(self):
        if (self.step + 1, RANK) == (terminate_at, 1):  # one rank's signal must stop both
            os.kill(os.getpid(), signal.SIGTERM)
        metrics = step(self)
        if name.startswith("zero"):
            from deepspeed.utils import safe_get_full_optimizer_state

            # DeepSpeed links only the first parameter group's state by itself.
            self._optimizer.engine.optimizer._relink_hp_params_optimizer_state()
            learnt = {k: v for k, v in self.head.named_parameters() if v.requires_grad}
            moments = {k: safe_get_full_optimizer_state(v, "exp_avg") for k, v in learnt.items()}
            torch.save(moments, f"{name}.moments.{RANK}")
        if name.startswith("sharded"):
            weights = list(self._setup.online_features.decoder.model.parameters())
            own = sum(getattr(w, "_local_tensor", w).untyped_storage().nbytes() for w in weights)
            Path(f"{name}.share.{RANK}").write_text(str(own / sum(4 * w.numel() for w in weights)))
        return metrics

    def crashing_save(self, folder, number):
        state = save(self, folder, number)
        if number == crash_in_save:
            for file in (folder / "deepspeed" / f"step-{number}").iterdir():
                os.truncate(file, 99)
            raise SystemExit(137)
        return state

    Trainer.train_step, DeepSpeedOptimizer.save = train_step, crashing_save
    try:
        status = main([*flags, "--output-dir", name])
    except SystemExit as ended:
        status = ended.code
    assert status != 2, name  # the other rank would wait for ever
    Trainer.train_step, DeepSpeedOptimizer.save = step, save
    torch.distributed.barrier()
    return status


if __name__ == "__main__":
    statuses = [run_case(**case) for case in json.loads(Path(sys.argv[-1]).read_text())]
    Path(f"statuses.{RANK}").write_text(json.dumps(statuses))
