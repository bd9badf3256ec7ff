import re
import runpy

import pytest
from commands import CHECKOUT


@pytest.mark.slow
def test_the_config_reference_is_current():
    script = runpy.run_path(str(CHECKOUT / "docs/write_reference.py"))
    assert script["PAGE"].read_text("utf-8") == script["reference"](), "run docs/write_reference.py"


def test_links_lead_somewhere():
    for page in [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
                ]
                assert anchor in slugs, (page.name, file, anchor)
