import re
from pathlib import Path

from docs.generate_parameters import PAGE_PATH, render_page

ROOT = Path(__file__).parent.parent


def test_render_page_equals_committed_file():
    assert PAGE_PATH.read_text() == render_page()


def read_anchors(path):
    headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_markdown_links_resolve():
    for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", path.read_text()):
            target = path.parent / name if name else path
            assert target.exists(), f"{path.name} links to {name}"
            if anchor:
                assert anchor in read_anchors(target), f"{path.name} links to {name}#{anchor}"


def test_package_versions_equal_latest_changelog_entry():
    version = re.findall(r"^## (\d\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0]
    assert f"<version>{version}</version>" in (ROOT / "package.xml").read_text()
    assert f'\nversion = "{version}"' in (ROOT / "pyproject.toml").read_text()
