"""For MkDocs: the README is the first page, and the examples are served as text."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files: Any, config: Any) -> Any:
    examples = sorted((ROOT / "examples").glob("*.py"))
    listing = "".join(f"- [{path.name}]({path.name}.txt)\n" for path in examples)
    pages = {f"examples/{path.name}.txt": path.read_text("utf-8") for path in examples}
    pages["examples/index.md"] = f"# Examples\n\n{listing}"
    pages["LICENSE.txt"] = (ROOT / "LICENSE").read_text("utf-8")
    for name, source in {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}.items():
        pages[name] = (ROOT / source).read_text("utf-8").replace("](docs/", "](")
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = re.sub(r"\]\((?:\.\./)?examples\)", "](examples/index.md)", markdown)
    return re.sub(r"\]\((?:\.\./)?(examples/\w+\.py|LICENSE)\)", r"](\1.txt)", markdown)
