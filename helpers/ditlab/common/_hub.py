"""Turn a model's name, Hub id or path into a local path, downloading only what is missing."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from ditlab.common._files import PathLike
from ditlab.common._output import TextBar, wants_progress
from ditlab.common._weights import (
    CONFIG,
    PIPELINE_INDEX,
    SCHEDULER_CONFIG,
    model_folder,
    shard_names,
    weight_files,
    weight_names,
)

_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".json", ".gguf")
_TIMEOUT_SECONDS = 15


def locate(
    source: PathLike, names: Mapping[str, str | Path], from_hub: Callable[[str], Path]
) -> Path:
    """Return the file or folder of a source. `from_hub` is asked only about a Hub id."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ValueError(f"source must be one of {list(names)}, a Hub id or a path: {source!r}.")
    if isinstance(source, str):
        source = names.get(source.strip().lower(), source)
    path = Path(source).expanduser()
    if path.exists():
        return path
    is_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII)
    if is_id and path.suffix.lower() not in _FILE_SUFFIXES:
        return from_hub(str(source))
    raise FileNotFoundError(
        f"There is no file or folder at {path.absolute()}. Check the path, or pass one of "
        f"{list(names)} or a Hub id such as 'owner/name'."
    )


def hub_model(repo: str, part: str) -> Path:
    """Return a folder with one diffusers model. `part` is its subfolder in a pipeline."""
    if cached := _from_cache(repo, part):
        return cached
    with explained(repo):
        root = _download_model(_connect(repo)[1], part)
    if root is None:
        raise FileNotFoundError(
            f"{repo!r} is not a local path, and on the Hub it holds no diffusers {part}. "
            "If it holds a single checkpoint, download that and pass its path."
        )
    return root


def fetch(repo: str, names: Sequence[str]) -> Path:
    """Return the folder that holds these top-level files of a repository."""
    cached = [huggingface_hub.try_to_load_from_cache(repo, name) for name in names]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    with explained(repo):
        _, download = _connect(repo)
        files = [download(name) for name in names]
    return files[0].parent


def model_files(repo: str) -> tuple[dict[str, int], Callable[[str], Path]]:
    """Return the size of each file in a repository, and a function that downloads one."""
    with explained(repo):
        info, download = _connect(repo, files_metadata=True)
    return {file.rfilename: file.size or 0 for file in info.siblings or ()}, download


@contextmanager
def explained(repo: str) -> Iterator[None]:
    """Turn whatever a download raises into an error that names the next step."""
    try:
        yield
    except Exception as error:  # the HTTP client's errors share no base with the Hub's
        raise _explain(error, repo) from error


def _connect(repo: str, **options: Any) -> tuple[Any, Callable[[str], Path]]:
    # This request has a time-out and no retries, so that a dead network is reported quickly.
    info = huggingface_hub.model_info(repo, timeout=_TIMEOUT_SECONDS, **options)
    revision = huggingface_hub.resolve_revision(repo)
    get = functools.partial(huggingface_hub.hf_hub_download, repo, revision=revision)
    return info, lambda name: Path(get(name, tqdm_class=_DownloadBar))


class _DownloadBar(TextBar):
    def __init__(self, *args: Any, **options: Any) -> None:
        is_off = huggingface_hub.utils.are_progress_bars_disabled() or not wants_progress()
        options["disable"] = is_off
        super().__init__(*args, **options)


def _from_cache(repo: str, part: str) -> Path | None:
    """Return the cached copy if it is complete. Asks no server, so it is quick when offline."""
    for name, depth in ((f"{part}/{CONFIG}", 1), (CONFIG, 0)):
        with suppress(FileNotFoundError, errors.HFValidationError):
            config = huggingface_hub.try_to_load_from_cache(repo, name)
            if isinstance(config, str):
                root = Path(config).parents[depth]
                weight_files(model_folder(root, part))
                return root
    return None


def _download_model(get: Callable[[str], Path], part: str) -> Path | None:
    """Download one model file by file, which spares a pipeline's other parts."""

    def download(name: str) -> Path | None:
        try:
            return get(name)
        except errors.EntryNotFoundError as error:
            if _status(error) == 404:
                return None
            raise

    for prefix in (f"{part}/", ""):
        if (config := download(prefix + CONFIG)) is None:
            continue
        if prefix:
            download(PIPELINE_INDEX)
            download(SCHEDULER_CONFIG)
        for name in weight_names():
            if weights := download(prefix + name):
                for shard in shard_names(weights) if weights.suffix == ".json" else ():
                    download(prefix + shard)
                return config.parents[1 if prefix else 0]
    return None


def _status(error: Exception) -> int | None:
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    return getattr(response, "status_code", None)


def _explain(error: Exception, repo: str) -> OSError:
    if isinstance(error, errors.GatedRepoError) or _status(error) == 403:
        return PermissionError(
            f"The Hub refused access to {repo}. If it is gated, accept its terms at "
            f"https://huggingface.co/{repo}, then run `hf auth login` or set HF_TOKEN. "
            "Otherwise a proxy may block it: pass the path of a local copy."
        )
    if isinstance(error, errors.HFValidationError) or _status(error) in (401, 404):
        return FileNotFoundError(
            f"{repo!r} is neither a local path nor a public model on the Hub. Check the "
            "spelling; for a private model, run `hf auth login`."
        )
    return OSError(
        f"Could not download {repo}, and it is not cached. Check the network connection, the "
        "free disk space and that HF_HUB_OFFLINE is unset, then try again; or pass the path of "
        f"a local copy. The cause: {error.__cause__ or error}"
    )
