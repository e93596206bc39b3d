"""A run's folder: whose it is, whether it is finished, and the lock on it."""

from __future__ import annotations

import hashlib
import json
import math
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .._messages import listed
from ..files.atomic import write_atomically
from ..files.reading import split_source
from .schema import Config

FORMAT, VERSION = "sbitool-run", 1
RESULTS = ("config.yaml", "posterior.safetensors", "samples.csv", "report.html", "summary.json")
# These say where and how long to work, so they may change between a kill and the resume.
_FREE_KEYS = {
    "device",
    "workers",
    "scheduler",
    "simulator.directory",
    "simulator.timeout",
    "simulator.retries",
    "training.show_train_summary",
    "sweep.trials",
}
_SCRIPTS = (".py", ".sh", ".r", ".jl", ".m", ".pl", ".rb", ".js", ".awk")


class RunFolder:
    """The folder of one config with one set of input files.

    ``run.json`` says which. ``summary.json`` is written last, so it marks a finished run.
    """

    def __init__(self, path: Path, config: Config) -> None:
        self.path = path.expanduser().resolve()
        self.work = self.path / "work"
        self.simulations = self.path / "simulations"
        self.inputs = {
            key: {"path": str(file), "sha256": _checksum(file)}
            for key, file in _input_files(config)
        }
        self._identity = _identity(config, self.inputs)
        self._record = self.path / "run.json"
        self._check_owner()

    def summary(self) -> dict[str, Any] | None:
        """The summary, if the run has finished and all its results are still there."""
        if all((self.path / name).is_file() for name in RESULTS):
            with suppress(ValueError):
                return json.loads((self.path / "summary.json").read_bytes())
        return None

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        write_atomically(self.path / name, json.dumps(_finite(content), indent=2) + "\n")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder. A new run that fails with nothing to keep leaves it as it was."""
        import filelock

        existed = self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise ValueError(
                f"{self.path} is in use by a run that is still going. Wait for it to end, or "
                "choose another --out."
            ) from None
        new = False
        try:
            self._check_owner()
            if new := not self._record.exists():
                record = {"format": FORMAT, "format_version": VERSION, "identity": self._identity}
                self.write_json("run.json", record)
            yield
        except (ValueError, TypeError):
            if new and not self._holds_work():
                for folder in self.work, self.simulations:
                    shutil.rmtree(folder, ignore_errors=True)
                for name in "config.yaml", "study.db", "run.json", ".lock":
                    (self.path / name).unlink(missing_ok=True)
                if not existed and not any(self.path.iterdir()):
                    self.path.rmdir()
            raise
        finally:
            lock.release()

    def _holds_work(self) -> bool:
        # A store makes its array x when the first simulation has worked.
        return any(self.simulations.glob("**/x")) or any(self.path.glob("posterior.safetensors"))

    def _check_owner(self) -> None:
        elsewhere = "Choose another --out, or remove the folder."
        if any(folder.is_file() for folder in (self.path, *self.path.parents)):
            raise ValueError(f"--out {self.path} is a file, or inside one; expected a folder.")
        if not self._record.exists():
            ours = (*RESULTS, "work", "simulations", "study.db", "zarr.json")
            if taken := [name for name in ours if (self.path / name).exists()]:
                raise ValueError(
                    f"{self.path} already holds {listed(taken)}, and not from this run. "
                    "Choose another --out."
                )
            return
        try:
            record = json.loads(self._record.read_bytes())
            newer, theirs = record["format_version"] > VERSION, dict(record.get("identity", {}))
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{self._record} is damaged, or not sbitool's. {elsewhere}") from None
        if newer:
            raise ValueError(
                f"{self.path} has format version {record['format_version']}, from a newer release; "
                f"this one reads version {VERSION}. Upgrade sbitool."
            )
        keys = sorted(key for key in {*theirs, *self._identity})
        if differing := [key for key in keys if theirs.get(key) != self._identity.get(key)]:
            raise ValueError(
                f"{self.path} holds another run, which differs in {listed(differing)}. {elsewhere}"
            )


def _input_files(config: Config) -> Iterator[tuple[str, Path]]:
    for key, source in config.data.given().items() if config.data else ():
        if isinstance(source, str):
            yield f"data.{key}", split_source(source)[0]
    if isinstance(config.observed, str):
        yield "observed", split_source(config.observed)[0]
    if not config.simulator:
        return
    file = (config.simulator.function or "").rpartition(":")[0]
    if file.endswith(".py"):
        yield "simulator.function", Path(file)
    # A command's program and scripts. Its other arguments may be files that it writes to.
    for position, word in enumerate(shlex.split(config.simulator.command or "")):
        program = position == 0 and word.startswith(".")
        path = Path(config.simulator.directory or ".", word)
        if (program or word.lower().endswith(_SCRIPTS)) and len(word) < 250 and path.is_file():
            yield f"simulator.command ({word})", path


def _checksum(path: Path) -> str:
    """The SHA-256 of a file; of a folder, that of its files' checksums in the order of names."""
    if path.is_dir():
        parts = (part for part in sorted(path.rglob("*")) if part.suffix not in (".lock", ".tmp"))
        digests = "".join(_checksum(part) for part in parts if part.is_file())
        return hashlib.sha256(digests.encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _identity(config: Config, inputs: dict[str, dict[str, str]]) -> dict[str, str]:
    """What decides the result. Files count by their content, so that a project can be moved."""
    settings: dict[str, Any] = {}
    for name, value in config.model_dump(exclude_defaults=True).items():
        if isinstance(value, dict) and name != "prior":
            settings |= {f"{name}.{key}": entry for key, entry in value.items()}
        else:
            settings[name] = value
    for key, file in inputs.items():
        settings[key] = file["sha256"] + settings.get(key, "").removeprefix(file["path"])
    return {key: json.dumps(value) for key, value in settings.items() if key not in _FREE_KEYS}


def _finite(value: Any) -> Any:
    """``value`` with null for NaN and infinity, which JSON does not have."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
