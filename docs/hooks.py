"""MkDocs hooks: the README is the site's first page, and links out of `docs/` become paths."""

import re
from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    readme = (Path(config.docs_dir).parent / "README.md").read_text()
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown, **_):
    return re.sub(r"\[([^\]]+)\]\((?:\.\./)?(derivations/[^)]+)\)", r"\1 (`\2`)", markdown)
