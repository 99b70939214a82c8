"""The code, specs, commands and links in the manual work. docs/architecture.md gives the conventions."""

import ast
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import jax
import numpy as np
import pytest
import typer
import yaml
from test_plugins import forgotten_afterwards  # noqa: F401

import moreau_compile as mc
from moreau_compile.cli.app import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^ *```([^\n]*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
SMALL_SPEC = """
nodes: [{name: logits, op: dense, features: 10}]
objective: {op: cross_entropy, target: label}
data: {source: digits}
train: {steps: 3}
"""
every_page = pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])


def blocks(page):
    """Each fenced block's label and text, and the blank lines that put it at its own line in a traceback."""
    text = page.read_text(encoding="utf-8")
    for found in FENCED.finditer(text):
        yield found[1].strip(), textwrap.dedent(found[2]), "\n" * text.count("\n", 0, found.start(2))


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def compile_spec(text):
    jax.config.update("jax_enable_x64", yaml.safe_load(text).get("dtype") == "float64")
    program = mc.compile(mc.loads(text))
    assert jax.tree.leaves(jax.eval_shape(program.init, jax.random.key(0))) and program.explain()


@every_page
def test_the_code_runs_and_the_specs_compile(page, tmp_path, monkeypatch, without_x64):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "specs", "specs")
    Path("spec.yaml").write_text(SMALL_SPEC)
    names = {"__name__": "manual", "mc": mc, "jax": jax, "np": np}
    for label, text, margin in blocks(page):
        if label == "python":
            exec(compile(margin + text, str(page), "exec"), names)
        elif label == "python fragment":
            ast.parse(margin + text, str(page))
        elif label in ("yaml", "yaml fragment"):
            entries = yaml.safe_load(margin + text)
            if label == "yaml" and isinstance(entries, dict) and {"nodes", "objective"} <= entries.keys():
                compile_spec(margin + text)
            if named := re.match(r"# (\w+\.yaml)\n", text):
                Path(named[1]).write_text(text, encoding="utf-8")


@every_page
def test_the_commands_and_their_options_exist(page):
    commands = typer.main.get_command(app).commands
    scripts = "".join(text.replace("\\\n", " ") for label, text, _ in blocks(page) if label == "sh")
    for name, rest in re.findall(r"moreau-compile ([a-z]+)(.*)", scripts):
        known = {option for parameter in commands[name].params for option in parameter.opts + parameter.secondary_opts}
        used = {word.partition("=")[0] for word in shlex.split(rest, comments=True) if word.startswith("--")}
        assert used <= known | {"--help"}, name


@every_page
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
