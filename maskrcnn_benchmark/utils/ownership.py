"""Tell this package's components from users' own, which get only what the original gave them."""


def is_built_in(component: object) -> bool:
    """False for a user's class, also one that derives from a built-in one."""
    return type(component).__module__.startswith("maskrcnn_benchmark.")
