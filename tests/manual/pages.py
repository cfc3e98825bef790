"""The manual's pages, and the examples on them.

Every fenced `python` or `sh` block is an example. A comment on the line before it can hold it back:

    <!-- needs: torch, gpu -->      runs where these modules import; also `gpu` and `tensorrt`
    <!-- not run: the reason -->    never runs, but must compile and use real flags

Lines that call pip, make or venv are left out of a block that runs. `stand_ins/PAGE.py` supplies
what a page's examples assume: its `prepare()` writes files to the current folder and may return
variables.
"""

import re
import shlex
from dataclasses import dataclass

from support import REPOSITORY

PAGES = {
    path.stem.lower().replace("-", "_"): path
    for path in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
}
FENCE = re.compile(
    r"^(?: *<!-- (?P<mark>needs|not run): (?P<detail>[^\n]+) -->\n+)?"
    r"(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True)
class Example:
    line: int
    language: str
    code: str
    needs: tuple[str, ...]
    runs: bool


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def examples_in(text):
    return [
        Example(
            line=text.count("\n", 0, block.start("code")) + 1,
            language=block["language"],
            code=re.sub(f"(?m)^{block['indent']}", "", block["code"]),
            needs=tuple(re.split(", *", block["detail"])) if block["mark"] == "needs" else (),
            runs=block["mark"] != "not run",
        )
        for block in FENCE.finditer(text)
        if block["language"] in ("python", "sh")
    ]


def arctune_commands(script):
    """The arguments of each call of arctune in a shell script, also under a launcher."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        command = []
        for word in [*lexer, ";"]:
            if word.strip("();<>|&"):
                command.append(word)
                continue
            if "arctune" in command[:-1] and not {"pip", "cmake"} & set(command):
                yield command[command.index("arctune") + 1 :]
            command = []
