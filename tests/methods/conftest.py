import pytest
import torch

from tests import support


class Cast:
    """A drafter of each kind, and targets of four tokens, so that any drafter is often right."""

    def __init__(self, folder):
        self.target = support.TinyModel(folder / "large", "llama", vocab_size=4)
        small = support.TinyModel(folder / "small", "llama", 2, vocab_size=4, num_hidden_layers=1)
        self._paths = {
            "eagle": {"ea_model_path": str(self.target.head_folder)},
            "head": {"ea_model_path": str(self.target.head_folder)},
            "model": {"drafter_path": str(small.folder)},
            "self": {"skip_layers": (0,)},
            "lookup": {},
            "memory": {},
        }
        for kind in ("medusa", "mlp"):
            support.random_steps(folder / kind, self.target.models.target.shape, kind)
            self._paths[kind] = {"ea_model_path": str(folder / kind)}
        support.random_head(folder / "mtp", self.target.models.target.shape, kind="mtp")
        self._paths["mtp"] = {"ea_model_path": str(folder / "mtp")}
        support.random_head(
            folder / "peagle", self.target.models.target.shape, kind="peagle", **support.PEAGLE
        )
        self._paths["peagle"] = {"ea_model_path": str(folder / "peagle")}
        blocks = {"dflash": {}, "dspark": {"markov_head_type": "rnn"}, "domino": {}}
        for kind, changes in blocks.items():
            support.random_block(folder / kind, self.target.models.target.shape, kind, **changes)
            self._paths[kind] = {"ea_model_path": str(folder / kind)}

        self._gemma = support.TinyModel(folder / "gemma", "gemma4", vocab_size=4)
        support.random_assistant(folder / "assistant", "gemma4", vocab_size=4)
        self._paths["assistant"] = {"ea_model_path": str(folder / "assistant")}

        foreign = support.TinyModel(folder / "foreign", "llama", 3, num_hidden_layers=1)
        support.byte_tokenizer(reverse=True).save_pretrained(foreign.folder)
        # These two are not values of --drafter, but each has code of its own.
        self._special_options = {
            "bigram": {"drafter": support.BIGRAM},  # It stands for a plug-in.
            "retokenized": {"drafter": "model", "drafter_path": str(foreign.folder)},
        }

    def target_of(self, drafter):
        return self._gemma if drafter == "assistant" else self.target

    def engine(self, *arguments, **options):
        return support.preset_engine(self.method(*arguments, **options))

    def method(self, drafter, draft=(), device="cpu", **sampling):
        target = self.target_of(drafter)
        models = target.models
        if device != "cpu":
            models = support.load_models(target.folder, device=device)
        method = support.make_method(models, None, self._options(drafter) | dict(draft), **sampling)
        if drafter == "memory":
            _fill(method.loaders[0].learner)
        return method

    def _options(self, drafter):
        if drafter in self._special_options:
            return self._special_options[drafter]
        options = {"drafter": drafter}
        for kind in drafter.split("+"):
            assert kind in self._paths, f"give Cast the files of the drafter {kind}"
            options |= self._paths[kind]
        return options


def _fill(memory):
    """An empty memory drafts nothing, so it is given one random answer."""
    tokens = torch.randint(4, (400,), generator=torch.Generator().manual_seed(0))
    memory.remember("", [], tokens.tolist())


@pytest.fixture(scope="session")
def cast(tmp_path_factory):
    with torch.random.fork_rng(devices=[]):  # The weights must not depend on which test runs first.
        torch.manual_seed(0)
        return Cast(tmp_path_factory.mktemp("cast"))
