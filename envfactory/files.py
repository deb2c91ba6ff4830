"""Writing a file so that a crash leaves the old one or the new one, never a part."""

import os
import uuid
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    path = path.resolve()  # through a link such as latest.safetensors, not over it
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
