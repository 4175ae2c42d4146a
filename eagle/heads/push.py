"""Upload a head's config, weights and card to the Hub, and nothing else from its folder."""

import json
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from eagle.errors import EagleError, first_line, require
from eagle.heads.base import OWN_KEY
from eagle.heads.card import CARD, card_for, without_paths
from eagle.heads.mtp.tensors import holds_mtp_head
from eagle.heads.storage import StoredHead, plugin_of
from eagle.nn.checkpoint import WEIGHT_FILES, weight_files
from eagle.utils.files import read_text
from eagle.utils.records import read_config

_CONFIG = "config.json"


def push(folder: Path, repo: str, *, public: bool, replace: bool) -> str:
    """Return the address of the commit."""
    require((folder / _CONFIG).is_file(), f"{folder} holds no finished head")
    files, api = _files_of(folder), HfApi()
    try:
        name = api.create_repo(repo, private=not public, exist_ok=True).repo_id
        taken = sorted(files.keys() & {*api.list_repo_files(name)})
        require(replace or not taken, f"{name} already has {', '.join(taken)}; add --replace")
        require(
            public or api.model_info(name).private,
            f"{name} is public, so anyone could read the head; add --public",
        )
        added = [CommitOperationAdd(path, contents) for path, contents in files.items()]
        return str(api.create_commit(name, added, commit_message="Add a draft head").commit_url)
    except EagleError:
        raise
    except Exception as error:  # The Hub's client raises the errors of several libraries.
        advice = "check the name, and log in with `hf auth login`"
        raise EagleError(f"cannot upload to {repo} ({first_line(error)}); {advice}") from None


def _files_of(folder: Path) -> dict[str, Path | bytes]:
    fields, weights = read_config(folder / _CONFIG), weight_files(folder)
    require(weights, f"{folder} holds no weights")
    if not plugin_of(str(folder)):  # Opening it checks that it is a whole head.
        require(not holds_mtp_head(folder), f"{folder} is a whole target; use `hf upload`")
        StoredHead(str(folder), None)
    index = [folder / name for name in WEIGHT_FILES if name.endswith(".json") and len(weights) > 1]
    shared = {
        key: without_paths(fields[key]) for key in (OWN_KEY, "_name_or_path") if key in fields
    }
    card = read_text(folder / CARD) if (folder / CARD).is_file() else card_for(fields)
    return {
        **{path.name: path for path in (*weights, *filter(Path.exists, index))},
        _CONFIG: (json.dumps(fields | shared, indent=2) + "\n").encode(),
        CARD: card.encode(),
    }
