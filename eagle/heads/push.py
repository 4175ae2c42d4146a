"""Upload a head's config, weights and card to the Hub, and nothing else from its folder."""

import json
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from eagle.errors import EagleError, first_line, require
from eagle.heads.card import CARD, card_for, without_paths
from eagle.heads.files import OWN_KEY, Fields
from eagle.heads.mtp.tensors import holds_mtp_head
from eagle.heads.storage import StoredHead, plugin_of
from eagle.nn.checkpoint import WEIGHT_FILES, weight_files
from eagle.utils.files import read_text
from eagle.utils.records import read_config

_CONFIG = "config.json"


def push(folder: Path, repo: str, *, public: bool, replace: bool) -> str:
    """Upload the head in `folder` to the Hub's repository `repo`, and return the commit's address.

    Uploading to a public repository needs `public`. Overwriting a file there needs `replace`.
    """
    require((folder / _CONFIG).is_file(), f"{folder} holds no finished head")
    files = _files_to_upload(folder)
    api = HfApi()
    try:
        repo_id = api.create_repo(repo, private=not public, exist_ok=True).repo_id
        existing = sorted(files.keys() & set(api.list_repo_files(repo_id)))
        require(
            replace or not existing, f"{repo_id} already has {', '.join(existing)}; add --replace"
        )
        require(
            public or api.model_info(repo_id).private,
            f"{repo_id} is public, so anyone could read the head; add --public",
        )

        additions = [CommitOperationAdd(name, contents) for name, contents in files.items()]
        commit = api.create_commit(repo_id, additions, commit_message="Add a draft head")
        return str(commit.commit_url)
    except EagleError:
        raise
    except Exception as error:  # The Hub's client raises the errors of several libraries.
        advice = "check the name, and log in with `hf auth login`"
        raise EagleError(f"cannot upload to {repo} ({first_line(error)}); {advice}") from None


def _files_to_upload(folder: Path) -> dict[str, Path | bytes]:
    """Check the head, and return the path or the contents of each file, by its name on the Hub."""
    fields = read_config(folder / _CONFIG)
    shards = weight_files(folder)
    require(shards, f"{folder} holds no weights")
    # Opening a head checks that it is complete. A plug-in cannot be opened without its code.
    if not plugin_of(str(folder)):
        require(not holds_mtp_head(folder), f"{folder} is a whole target; use `hf upload`")
        StoredHead(str(folder), target=None)

    files: dict[str, Path | bytes] = {shard.name: shard for shard in shards}
    if len(shards) > 1:
        for name in WEIGHT_FILES:
            is_index = name.endswith(".json")
            if is_index and (folder / name).exists():
                files[name] = folder / name

    files[_CONFIG] = (json.dumps(_shareable_config(fields), indent=2) + "\n").encode()
    card = read_text(folder / CARD) if (folder / CARD).is_file() else card_for(fields)
    files[CARD] = card.encode()
    return files


def _shareable_config(fields: Fields) -> Fields:
    """Return the config `fields` with each local path cut down to its last component."""
    shareable = dict(fields)
    # These keys can hold paths. `OWN_KEY` holds our record of how the head was trained.
    for key in (OWN_KEY, "_name_or_path", "speculators_config"):
        if key in fields:
            shareable[key] = without_paths(fields[key])
    return shareable
