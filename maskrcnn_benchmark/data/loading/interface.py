"""What the engine needs of a loader, and the adapter for loaders that scripts bring."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from maskrcnn_benchmark.data.loading.order import Request
from maskrcnn_benchmark.data.loading.tiling import Tiling
from maskrcnn_benchmark.data.loading.views import TestViews
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.image_list import ImageList
from maskrcnn_benchmark.structures.targets import Targets

Batch = tuple[ImageList, Targets | Sequence[BoxList] | Tensor, Sequence[int]]
"""Images, their targets (class labels for a classifier), and their indices in the data set."""

BatchSource = Callable[[Iterable[list[Request]]], Iterator[Batch]]
"""Loads one batch for each list of requests, in order."""


class SizedBatches(Protocol):
    """The least that a script's own loader must be: an iterable of batches with a length."""

    def __iter__(self) -> Iterator[Batch]: ...

    def __len__(self) -> int: ...


class Loader(ABC):
    """What training and evaluation both need of a loader."""

    dataset: Any
    """The data set that the batches' indices refer to. It may be of any kind that a user has
    written, and is None if a script's loader names none."""

    @abstractmethod
    def __iter__(self) -> Iterator[Batch]: ...

    @abstractmethod
    def __len__(self) -> int: ...


class BaseTrainingLoader(Loader):
    """What training needs of a loader. Its length is the run's, in steps, wherever it starts."""

    source: BatchSource | None
    """What loads the batches, if that is known."""
    seed: int | None
    """The seed of the order and the augmentation, if that is known."""
    iters_per_epoch: int | None
    """The number of steps in an epoch, if that is known."""
    fitted: Mapping[str, object]
    """The settings that the loader follows in place of the config's, as the data asks for them."""

    @abstractmethod
    def replan(self, steps: int) -> None:
        """Tell augmentation that follows the run's progress how long the run is."""


class BaseEvaluationLoader(Loader):
    """What evaluation needs of a loader. Its length is the number of this rank's batches."""

    views: TestViews | None = None
    """The test-time augmentation for which it leaves images unresized."""
    tiling: Tiling | None = None
    """How its large images may be seen in tiles. None rules tiles out."""
    place: tuple[int, int]
    """This rank, and the number of ranks that share the images."""

    @abstractmethod
    def without(self, indices: Collection[int]) -> "BaseEvaluationLoader":
        """A loader of the same data that skips these images. Only one with `tiling` is asked."""


class ForeignLoader(BaseTrainingLoader, BaseEvaluationLoader):
    """Adapts a script's own loader, such as a `DataLoader`, to what the engine needs.

    It takes over whichever of the declared attributes that loader has.
    """

    def __init__(self, given: Any) -> None:
        """Wrap a user's loader, with defaults for the `Loader` attributes that it lacks."""
        self._given = given
        self.dataset = getattr(given, "dataset", None)
        self.source = getattr(given, "source", None)
        self.seed = getattr(given, "seed", None)
        self.iters_per_epoch = getattr(given, "iters_per_epoch", None)
        self.fitted = getattr(given, "fitted", {})
        self.views = getattr(given, "views", None)
        self.tiling = getattr(given, "tiling", None)
        self.place = getattr(given, "place", (0, 1))

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)

    def replan(self, steps: int) -> None:
        """Pass the run's length on, if the script's loader has a `replan`."""
        if hasattr(self._given, "replan"):
            self._given.replan(steps)

    def without(self, indices: Collection[int]) -> BaseEvaluationLoader:
        """A loader that leaves out the images of these indices."""
        return as_evaluation_loader(self._given.without(indices))


def dataset_of(loader: Iterable[object]) -> object:
    """The data set of any loader, such as one that a hook gave the trainer. None if it has none."""
    return loader.dataset if isinstance(loader, Loader) else ForeignLoader(loader).dataset


def as_training_loader(loader: Iterable[object]) -> BaseTrainingLoader:
    """The loader itself if it has the declared interface, and otherwise an adapter around it."""
    return loader if isinstance(loader, BaseTrainingLoader) else ForeignLoader(loader)


def as_evaluation_loader(loader: Iterable[object]) -> BaseEvaluationLoader:
    """The loader itself if it has the declared interface, and otherwise an adapter around it."""
    return loader if isinstance(loader, BaseEvaluationLoader) else ForeignLoader(loader)
