"""Takes the code out of a page of the docs, so that tests can run it."""

import re

from support import ROOT


def code_blocks(page, language="python"):
    """The fenced blocks in that language on ``docs/<page>``, in order."""
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    assert blocks, f"{page} has no {language} block"
    return blocks


def write_files(page, folder, language="python"):
    """Write out each block whose first line is a comment that names a file, as ``# test_it.py``.

    Blocks that name the same file are joined. Returns the names.
    """
    files = {}
    for block in code_blocks(page, language):
        if named := re.match(r"# (\S+\.\w+)\n", block):
            files.setdefault(named[1], []).append(block)
    assert files, f"no {language} block of {page} names a file"
    for name, blocks in files.items():
        (folder / name).write_text("\n\n".join(blocks))
    return list(files)
