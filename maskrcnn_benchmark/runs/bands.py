"""What `train --data` chooses for images that are not just grey or RGB."""

from collections.abc import Sequence

from maskrcnn_benchmark.config.settings import Origin
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.measuring import find_bands, measure_shares
from maskrcnn_benchmark.data.media.channels import channels_of
from maskrcnn_benchmark.runs.plan import Plan
from maskrcnn_benchmark.weights.storage import Checkpoint

_WORTH_SHOWING = 0.25
"""The share, beside the best band's, from which objects can be made out in a band."""


def choose_bands(plan: Plan, datasets: Sequence[TableDataset], weights: Checkpoint) -> None:
    """Choose the channels that the model sees, how much each counts at first, and those to show.

    It sees all bands, unless the starting `weights` were trained on some of them.
    """
    if not plan.cfg.INPUT.CHANNELS and (bands := find_bands(datasets)):
        learned = tuple(weights.get("config", {}).get("INPUT.CHANNELS", ()))
        if learned and set(learned) <= set(bands):
            plan.choose({"INPUT.CHANNELS": learned}, Origin.WEIGHTS)
        else:
            plan.choose({"INPUT.CHANNELS": bands})
    channels = channels_of(plan.cfg)
    if len(channels) <= 3:
        return
    shares = measure_shares(datasets, channels)
    if not plan.cfg.INPUT.CHANNEL_SHARES:
        plan.choose({"INPUT.CHANNEL_SHARES": shares})
    if shares and max(shares[:3]) < _WORTH_SHOWING and not plan.cfg.INPUT.SHOWN_CHANNELS:
        best = sorted(zip(shares, channels), reverse=True)[:3]
        shown = sorted(channel for share, channel in best if share >= _WORTH_SHOWING)
        plan.choose({"INPUT.SHOWN_CHANNELS": tuple(shown)})
