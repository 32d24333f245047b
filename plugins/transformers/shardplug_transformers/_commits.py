"""Makes all ranks take a model's files from one commit. Only the first rank asks the hub."""

import itertools
from collections.abc import Sequence

from shardplug import Group, collectives
from shardplug.errors import MismatchError
from shardplug_transformers._files import ModelFiles


def share(files: ModelFiles, groups: Sequence[Group]) -> ModelFiles:
    """Give the first rank's commit to each rank that asks for the same files, and return them."""
    with collectives.agreeing(groups, "from_pretrained"):
        if not any(group.rank for group in groups):
            files.pin()
    for group in groups:
        *asked, commit = group.exchange([files.name, files.revision, files.commit])[0]
        if asked == [files.name, files.revision]:
            files.adopt(commit)
    return files


def require_one(files: ModelFiles, groups: Sequence[Group]) -> None:
    """Raise on every rank if those that asked for other files than the first got another commit."""
    commits = {files.commit} if files.commit else set()
    for group in groups:
        commits = set(itertools.chain(*group.exchange(sorted(commits))))
    if len(commits) > 1:
        raise MismatchError(
            f"from_pretrained: the ranks have different commits of {files.name!r}, "
            f"{sorted(commits)}. Give every rank the same name and revision"
        )
