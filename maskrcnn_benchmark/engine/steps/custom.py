"""The base of users' own training steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.engine.distributed.ranks import parallelise
from maskrcnn_benchmark.engine.other_data import Batches
from maskrcnn_benchmark.engine.steps.plain import Losses, Step, StepOptions
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.wrappers import unwrap

Part = TypeVar("Part")


class CustomStep(Step):
    """Override `compute`. Precision, accumulation, clipping and the updates stay as configured."""

    def __init__(
        self, cfg: Config, model: nn.Module, optimizer: Optimizer, device: torch.device
    ) -> None:
        super().__init__(model, optimizer, device, StepOptions.of(cfg, device))
        self.cfg, self.network, self.forward = cfg, unwrap(model), self.compute
        self._kept: dict[str, Any] = {}

    def compute(self, images: Any, targets: Any) -> Losses:
        """The named losses, whose sum is minimised. Call `self.model` once in it."""
        return self.model(images, targets)

    def keep(self, name: str, part: Part) -> Part:
        """Put a part's `state_dict` into checkpoints. Use what this returns.

        A module goes to the device, and the ranks share its gradients. An optimizer or a scheduler
        steps along with the model's.
        """
        if name in self._kept:
            raise InputError(f"{type(self).__name__} keeps two parts as {name!r}. Rename one.")
        self._kept[name] = part
        if isinstance(part, Optimizer):
            self.optimizers.append(part)
        elif isinstance(part, nn.Module):
            part.to(self.device)
            if comm.get_world_size() > 1 and any(p.requires_grad for p in part.parameters()):
                shared: Any = parallelise(part, self.device, self.cfg.MODEL.ALLOW_UNUSED_PARAMETERS)
                return shared
        return part

    @contextmanager
    def recording(self, layer: str) -> Iterator[list[Any]]:
        """Yields a list, which gains each output of the model's layer of that name."""
        outputs: list[Any] = []
        module = self.network.get_submodule(layer)
        with module.register_forward_hook(lambda *call: outputs.append(call[-1])):
            yield outputs

    def batches_of(self, datasets: Sequence[str]) -> Batches:
        """Endless (images, targets) of further data sets. Their position is checkpointed."""
        stream = sum(isinstance(part, Batches) for part in self._kept.values()) + 1
        return self.keep(f"batches {stream}", Batches(self.cfg, datasets, self.network, stream))

    def update(self) -> None:
        super().update()
        for part in self._kept.values():
            if isinstance(part, LRScheduler):
                part.step()

    def close(self) -> None:
        for part in self._kept.values():
            if isinstance(part, Batches):
                part.close()

    def state_dict(self) -> dict[str, Any]:
        kept = {name: part.state_dict() for name, part in self._kept.items()}
        return super().state_dict() | {"kept": kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if (saved := state.get("kept", {})).keys() != self._kept.keys():
            raise InputError(
                f"The checkpoint's step kept {sorted(saved)}, but {type(self).__name__} keeps "
                f"{sorted(self._kept)}. Give it as MODEL.WEIGHT with a new OUTPUT_DIR."
            )
        for name, part in self._kept.items():
            part.load_state_dict(saved[name])
