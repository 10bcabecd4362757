"""The blocks of code in the README and the docs."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    code: str
    line: int


def blocks(page, *languages):
    text = (ROOT / page).read_text()
    return [
        Block(found["code"], text.count("\n", 0, found.start("code")) + 1)
        for found in BLOCK.finditer(text)
        if found["language"] in languages
    ]


def python(page):
    return blocks(page, "python", "py")


def other_than_python(page):
    return blocks(page, "sh", "bash", "console", "cpp", "cmake", "yaml", "dockerfile")


def code(page, words):
    """Returns the one block, other than Python, that has these words.

    Pass both as literals: tests/docs reads these calls, to find the blocks that no test runs.
    """
    found = [block.code for block in other_than_python(page) if words in block.code]
    assert len(found) == 1, f"{page} has {len(found)} blocks with {words!r}"
    return found[0]
