"""Lightning checkpoints in safetensors format, so that resuming loads no pickle."""

import ast
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO
from lightning_utilities.core.apply_func import apply_to_collection
from safetensors import safe_open
from safetensors.torch import save_file

from siamese_ros.files import replace_path_atomically

_STRUCTURE_KEY = "outline"


class SafetensorsCheckpointIO(CheckpointIO):
    """Checkpoint I/O with tensors in the file body and the rest as a literal in the header."""

    def save_checkpoint(self, checkpoint: dict, path: Any, storage_options: Any = None) -> None:
        tensors: dict[str, torch.Tensor] = {}

        def extract_tensor(tensor: torch.Tensor) -> bytes:
            key = str(len(tensors))
            tensors[key] = tensor.detach().cpu().contiguous().clone()
            return key.encode()

        contents = {**checkpoint, "state_dict": dict(checkpoint["state_dict"])}
        structure = repr(apply_to_collection(contents, torch.Tensor, extract_tensor))
        with replace_path_atomically(Path(path)) as temporary_path:
            save_file(tensors, temporary_path, {_STRUCTURE_KEY: structure})

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict:
        with safe_open(path, "pt") as file:
            structure = ast.literal_eval(file.metadata()[_STRUCTURE_KEY])
            return apply_to_collection(structure, bytes, lambda key: file.get_tensor(key.decode()))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
