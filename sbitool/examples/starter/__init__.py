"""The project that ``sbitool init`` writes."""

from __future__ import annotations

from importlib.resources import files
from pathlib import Path

from ..._messages import listed
from ...batch.schema import json_schema
from ...files.atomic import write_atomically


def write_starter(folder: Path) -> list[Path]:
    """Write the config, its model and its schema into ``folder``, over nothing."""
    names = "config.yaml", "model.py"
    texts = {name: files(__name__).joinpath(name).read_text(encoding="utf-8") for name in names}
    texts["config.schema.json"] = json_schema()
    if folder.is_file():
        raise ValueError(f"{folder} is a file; expected a folder.")
    if taken := [name for name in texts if (folder / name).exists()]:
        raise ValueError(f"{folder} already holds {listed(taken)}. Choose another folder.")
    for name, text in texts.items():
        write_atomically(folder / name, text)
    return [folder / name for name in texts]
