from itertools import chain

import pytest

from tests import support


class Cast:
    """A target of four tokens, so that any drafter is often right; and a drafter of each kind."""

    def __init__(self, folder):
        self.target = support.TinyModel(folder / "large", "llama", vocab_size=4)
        small = support.TinyModel(folder / "small", "llama", 2, vocab_size=4, num_hidden_layers=1)
        self._paths = {
            "eagle": {"ea_model_path": str(self.target.head_folder)},
            "model": {"drafter_path": str(small.folder)},
            "lookup": {},
        }
        for kind in ("medusa", "mlp"):
            support.random_steps(folder / kind, self.target.models.target.shape, kind)
            self._paths[kind] = {"ea_model_path": str(folder / kind)}
        support.random_head(folder / "mtp", self.target.models.target.shape, kind="mtp")
        self._paths["mtp"] = {"ea_model_path": str(folder / "mtp")}
        for kind, changes in (("dflash", {}), ("dspark", {"markov_head_type": "rnn"})):
            support.random_block(folder / kind, self.target.models.target.shape, kind, **changes)
            self._paths[kind] = {"ea_model_path": str(folder / kind)}

    def engine(self, *arguments, **options):
        return support.preset_engine(self.method(*arguments, **options))

    def method(self, drafter, draft=(), device="cpu", **sampling):
        if drafter == "bigram":  # It stands for a plug-in.
            options = {"drafter": support.BIGRAM}
        else:
            paths = (self._paths[kind].items() for kind in drafter.split("+"))
            options = {"drafter": drafter, **dict(chain.from_iterable(paths))}
        models = self.target.models
        if device != "cpu":
            models = support.load_models(self.target.folder, device=device)
        return support.make_method(models, None, options | dict(draft), **sampling)


@pytest.fixture(scope="session")
def cast(tmp_path_factory):
    return Cast(tmp_path_factory.mktemp("cast"))
