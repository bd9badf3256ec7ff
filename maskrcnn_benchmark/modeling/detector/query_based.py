"""What the engine must know of a detector that matches its queries to objects one to one."""

from collections.abc import Callable


class QueryBased:
    """A further base of such a family, which tells a static step how to serve it.

    Its losses cost as much for an empty slot as for an object, so the step keeps the slots few.
    They divide by `Targets.mean_count`, so the ranks count their objects before each pass.
    Its step is captured, but never compiled.
    """

    def graph_obstacle(self) -> str:
        """Why the model's step cannot be captured, whatever its padding. Empty if it can."""
        return ""

    def owns_hook(self, hook: Callable[..., object]) -> bool:
        """Whether one of torch's hooks is a part of the model, and so may be captured with it."""
        return False
