import textwrap

import pytest


@pytest.fixture
def write(tmp_path):
    """Save indented text, or bytes as they are, and return the path."""

    def save(content, name="config.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            content = textwrap.dedent(content).lstrip("\n").encode()
        path.write_bytes(content)
        return path

    return save
