"""A MkDocs hook: each text file outside docs/ that a page links to, such as an example, becomes a page."""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

CHECKOUT = Path(__file__).parents[1]
OUTWARD_LINK = re.compile(r"\]\(\.\./([^)#]+)\)")


def on_files(files, config):
    names = {name for page in files.documentation_pages() for name in OUTWARD_LINK.findall(page.content_string)}
    for name in sorted(names):
        path = CHECKOUT / name
        listing = f"# {name}\n\n````{path.suffix[1:]}\n{path.read_text('utf-8')}````\n"
        files.append(File.generated(config, f"{name}.md", content=listing, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown, **_):
    return OUTWARD_LINK.sub(r"](\1.md)", markdown)
