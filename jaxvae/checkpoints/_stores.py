"""Finds a model's files, by relative names such as "vae/config.json", in a local folder or on the Hub."""

import os
from pathlib import Path

from jaxvae.checkpoints._errors import CheckpointError


class Folder:
    """A folder on this machine."""

    is_local = True

    def __init__(self, root: Path) -> None:
        self.root, self.label = root, str(root)

    def find(self, name: str) -> Path | None:
        path = self.root / name
        return path if os.path.isfile(path) else None

    def names(self, folder: str) -> list[str]:
        paths = (self.root / folder).glob("*")
        return sorted(f"{folder}/{path.name}".lstrip("/") for path in paths if path.is_file())

    def missing(self, explanation: str) -> FileNotFoundError:
        return FileNotFoundError(f"{self.label} {explanation}")


class HubRepository:
    """A model repository. Files are asked for one by one, so only the VAE's are ever downloaded."""

    is_local = False

    def __init__(self, repo_id: str, revision: str | None) -> None:
        self.label = repo_id
        self._revision = revision
        self._failure: Exception | None = None  # once the Hub has not answered, only the cache is consulted
        self._is_cached = False

    def find(self, name: str) -> Path | None:
        """Returns the file's path on this machine, fetching it if need be, or None if the repository lacks it."""
        import huggingface_hub  # slow to import, and local files do not need it
        from huggingface_hub import errors

        try:
            found = huggingface_hub.hf_hub_download(
                self.label, name, revision=self._revision, local_files_only=self._failure is not None
            )
        except errors.LocalEntryNotFoundError as error:
            # A mirror's 404 lacks the Hub's error code, so the client reports it as a failure to connect.
            cause = error.__cause__
            if not (isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404):
                self._failure = self._failure or error
            return None
        except errors.EntryNotFoundError:
            return None
        except (errors.GatedRepoError, errors.RepositoryNotFoundError) as error:
            # Without a token the Hub will not even say whether a file exists, but the cache may hold the whole model.
            self._failure = error
            return None
        except errors.RevisionNotFoundError as error:
            raise self.missing(f"has no revision {self._revision!r} on the Hub.") from error

        # The path is documented to end in COMMIT/name. Later files come from that commit, even if the branch moves.
        self._revision = Path(found).parents[name.count("/")].name
        self._is_cached = True
        return Path(found)

    def names(self, folder: str) -> list[str]:
        """Returns the names of the files in a folder."""
        import huggingface_hub

        try:
            if self._failure is None:
                names = huggingface_hub.HfApi().list_repo_files(self.label, revision=self._revision)
                return sorted(name for name in names if name.rpartition("/")[0] == folder)
        except Exception as error:  # the HTTP library's errors differ between versions; `missing` reports this one
            self._failure = error
        return self._cached_names(folder)

    def _cached_names(self, folder: str) -> list[str]:
        import huggingface_hub

        try:
            repositories = huggingface_hub.scan_cache_dir(huggingface_hub.constants.HF_HUB_CACHE).repos
        except huggingface_hub.CacheNotFound:
            return []
        ours = (repo for repo in repositories if (repo.repo_type, repo.repo_id) == ("model", self.label))
        for snapshot in (each for repo in ours for each in repo.revisions):
            if (self._revision or "main") in (snapshot.commit_hash, *snapshot.refs):
                self._is_cached = True
                return Folder(snapshot.snapshot_path).names(folder)
        return []

    def missing(self, explanation: str) -> FileNotFoundError | CheckpointError:
        """Returns the error for something that was not found, with the reason if the Hub did not answer."""
        from huggingface_hub import errors

        if self._failure is None:
            return FileNotFoundError(f"{self.label} {explanation}")
        if isinstance(self._failure, errors.GatedRepoError):
            cached = f" The cached copy {explanation}" if self._is_cached else ""
            return CheckpointError(
                f"{self.label} is gated. Accept its terms on the Hub, then run `hf auth login` or set HF_TOKEN.{cached}"
            )
        if isinstance(self._failure, errors.RepositoryNotFoundError):
            return FileNotFoundError(
                f"{self.label} is neither a local path nor a repository on the Hub. "
                "If it is private, run `hf auth login` or set HF_TOKEN."
            )
        cause = str(self._failure.__cause__ or self._failure).strip().partition("\n")[0]
        if self._is_cached:
            return FileNotFoundError(f"The cached {self.label} {explanation} The Hub gave nothing more ({cause}).")
        return FileNotFoundError(
            f"{self.label} is not a local path, its model is not in the cache, and the Hub did not give it ({cause}). "
            "Check the name, the connection and HF_HUB_OFFLINE."
        )


Store = Folder | HubRepository
