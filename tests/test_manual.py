"""The manual is true: the guide's commands print what it shows, and no link outside the site is broken."""

import contextlib
import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import s3
from processes import ROOT

EXAMPLES = ROOT / "examples/guide"
GUIDE = sorted((ROOT / "docs/guide").glob("*.md"))


def commands_in(page):
    """Each command that needs no GPU, with the output that the page shows."""
    blocks = re.findall(r"^```console\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    found = (each.partition("\n")[::2] for block in blocks for each in re.split(r"(?m)^\$ ", block)[1:])
    return [(command, output) for command, output in found if not command.endswith("# needs a GPU")]


@pytest.mark.release
@pytest.mark.parametrize("page", GUIDE, ids=lambda page: page.stem)
def test_the_guides_commands_print_what_it_shows(page, tmp_path, built_hooks):
    folder = shutil.copytree(EXAMPLES / "recordings", tmp_path / "guide")
    shutil.copy(EXAMPLES / "ranks.py", folder)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert (commands := commands_in(page))
    with contextlib.ExitStack() as servers:
        if any("s3://" in command for command, _ in commands):
            environment |= servers.enter_context(s3.server(tmp_path))[1]
        for command, shown in commands:
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            done = subprocess.run(command, shell=True, cwd=folder, env=environment, **options)
            assert done.returncode == ("--fail-on" in command), done.stdout
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(shown, done.stdout, flags), f"$ {command}\n{done.stdout}"


@pytest.mark.parametrize("name", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_links_from_outside_the_site_lead_somewhere(name):
    """MkDocs checks the links inside it."""
    from markdown.extensions.toc import slugify

    links = re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", (ROOT / name).read_text())
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", (ROOT / path).read_text())
            assert anchor in [slugify(heading, "-") for heading in headings], f"{path}#{anchor}"
