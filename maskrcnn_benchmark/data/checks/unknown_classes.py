"""What it means when a data set has objects of classes that a model lacks."""

from collections.abc import Iterator, Sequence

from maskrcnn_benchmark.data.checks.findings import Finding, examples
from maskrcnn_benchmark.structures.classes import plain_name


def find_unknown_classes(
    unknown: Sequence[str], known: Sequence[str], labelled: int, is_train: bool = False
) -> Iterator[Finding]:
    """Report the `unknown` classes of a data set, which match none that the model has `known`.

    `labelled` is how many of its classes have objects. They are an error in training, if all are
    unknown, or if one is only another spelling of a known class, since that would score 0.
    """
    if not unknown:
        return
    what = (
        f"it has objects of classes ({examples(unknown)}) that are not among the "
        f"model's ({examples(known)}). Classes are matched by name."
    )
    spellings = {plain_name(name): name for name in known}
    twins = [
        f"{name!r} and {spellings[plain_name(name)]!r}"
        for name in unknown
        if plain_name(name) in spellings
    ]
    if twins:
        yield Finding("error", f"{what} Give the names that mean one class one spelling", twins)
    elif is_train or len(unknown) == labelled:
        yield Finding("error", f"{what} Correct the names, or train a new model on these classes")
    else:
        yield Finding("warning", f"{what} These score AP 0")
