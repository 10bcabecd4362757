"""A hook of MkDocs, for links from the manual to the repository's other files.

Such a link works on a code host. The built manual has only docs/, so there it becomes plain text.
"""

import logging
import re
from pathlib import Path
from typing import Any

_LINK = re.compile(r"\[(?P<text>[^\]]+)\]\((?P<path>\.\./[^)#]*)[^)]*\)")
_logger = logging.getLogger("mkdocs.hooks.source_links")


def on_page_markdown(markdown: str, *, page: Any, config: Any, **_: Any) -> str:
    def replace(link: re.Match[str]) -> str:
        target = Path(page.file.abs_src_path).parent.joinpath(link["path"]).resolve()
        if target.is_relative_to(Path(config.docs_dir).resolve()):
            return link[0]
        if not target.exists():
            _logger.warning("%s links to %s, which does not exist", page.file.src_uri, link["path"])
        return link["text"]

    return _LINK.sub(replace, markdown)
