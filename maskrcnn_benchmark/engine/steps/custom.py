"""What users' own steps and hooks build on: the base of a step, and batches of other data sets."""

import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.build import TrainingLoader, training_loader
from maskrcnn_benchmark.data.record import record_of
from maskrcnn_benchmark.engine.distributed import parallelise
from maskrcnn_benchmark.engine.prefetch import BatchTargets, DeviceBatch, on_device
from maskrcnn_benchmark.engine.steps.plain import Losses, StateDict, Step, StepOptions
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import classes_of_model
from maskrcnn_benchmark.structures.image_list import ImageList
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.wrappers import unwrap


class Stateful(Protocol):
    """Anything whose state a checkpoint can keep, such as a module or an optimizer."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict, /) -> object: ...


Part = TypeVar("Part", bound=Stateful)


def loader_for(
    cfg: Config, datasets: Sequence[str], model: nn.Module, start: int = 0
) -> TrainingLoader:
    """An endless loader from step `start`, with the run's augmentation and the model's classes."""
    cfg = cfg.merged({"DATASETS.TRAIN": datasets, "OUTPUT_DIR": ""})
    seed = max(cfg.SEED, 0)
    loader = training_loader(
        cfg, comm.get_world_size() > 1, start, seed, classes_of_model(model), record_of(model)
    )
    loader.end = sys.maxsize
    return loader


class Batches(Iterator[tuple[ImageList, BatchTargets]]):
    """Endless micro-batches of further data sets, on the model's device.

    `stream` is added to the run's seed, so that each iterator has an order of its own.
    """

    def __init__(self, cfg: Config, datasets: Sequence[str], model: nn.Module, stream: int) -> None:
        """Build a training loader of one pass's batch size, with a seed offset by `stream`."""
        ranks = comm.get_world_size()
        per_rank = max(cfg.SOLVER.IMS_PER_BATCH // ranks // StepOptions.passes_of(cfg), 1)
        cfg = cfg.replaced(
            {"SEED": max(cfg.SEED, 0) + stream, "SOLVER.IMS_PER_BATCH": per_rank * ranks}
        )
        self._loader = loader_for(cfg, datasets, model)
        self._device = next(model.parameters()).device
        self._drawn = 0
        self._open: Generator[DeviceBatch, None, None] | None = None

    def __next__(self) -> tuple[ImageList, BatchTargets]:
        """The next images and targets, on the model's device."""
        if self._open is None:
            self._loader.start = self._drawn
            self._open = on_device(self._loader, self._device)
        self._drawn += 1
        return next(self._open)[:2]

    def close(self) -> None:
        """Stop loading. Asking for another batch starts again at the same position."""
        if self._open is not None:
            self._open.close()
        self._open = None

    def state_dict(self) -> StateDict:
        """The number of batches drawn so far."""
        return {"drawn": self._drawn}

    def load_state_dict(self, state: StateDict) -> None:
        """Close the loader, so that it reopens at the saved batch."""
        self.close()
        self._drawn = state["drawn"]


class CustomStep(Step):
    """The base of a user's own step, which overrides `compute`.

    Precision, accumulation, clipping and the updates stay as configured.
    """

    def __init__(
        self, cfg: Config, model: nn.Module, optimizer: Optimizer, device: torch.device
    ) -> None:
        """Take the step's options from the config, and use `compute` as its forward pass."""
        super().__init__(model, optimizer, device, StepOptions.of(cfg, model, device))
        self.cfg = cfg
        self.network = unwrap(model)
        self.forward = self.compute
        self._kept: dict[str, Stateful] = {}

    def compute(self, images: ImageList, targets: BatchTargets) -> Losses:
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
                wrapped = parallelise(part, self.device, self.cfg.MODEL.ALLOW_UNUSED_PARAMETERS)
                return cast(Part, wrapped)  # The wrapper is called as the module is.
        return part

    @contextmanager
    def recording(self, layer: str) -> Iterator[list[object]]:
        """Yield a list that collects each output of the model's named layer during the block."""
        outputs: list[object] = []
        module = self.network.get_submodule(layer)
        with module.register_forward_hook(lambda *call: outputs.append(call[-1])):
            yield outputs

    def batches_of(self, datasets: Sequence[str]) -> Batches:
        """Endless (images, targets) of further data sets. Their position is checkpointed."""
        stream = sum(isinstance(part, Batches) for part in self._kept.values()) + 1
        return self.keep(f"batches {stream}", Batches(self.cfg, datasets, self.network, stream))

    def update(self) -> None:
        """Step all optimizers, and then the schedulers that were given to `keep`."""
        super().update()
        for part in self._kept.values():
            if isinstance(part, LRScheduler):
                part.step()

    def close(self) -> None:
        """Close the extra batch streams that the step keeps."""
        for part in self._kept.values():
            if isinstance(part, Batches):
                part.close()

    def state_dict(self) -> StateDict:
        """The loss scaler's state, and that of each part that the step keeps."""
        kept = {name: part.state_dict() for name, part in self._kept.items()}
        return super().state_dict() | {"kept": kept}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the scaler and the kept parts. Refuse a checkpoint that kept other parts."""
        super().load_state_dict(state)
        saved = state.get("kept", {})
        if saved.keys() != self._kept.keys():
            raise InputError(
                f"The checkpoint's step kept {sorted(saved)}, but {type(self).__name__} keeps "
                f"{sorted(self._kept)}. Give it as MODEL.WEIGHT with a new OUTPUT_DIR."
            )
        for name, part in self._kept.items():
            part.load_state_dict(saved[name])
