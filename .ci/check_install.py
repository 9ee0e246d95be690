"""Fail if the installed package lacks a source file. The package list is written by hand."""

import sys
from pathlib import Path

import tracegraph

checkout, installed = Path(sys.argv[1]), Path(tracegraph.__file__).parent
missing = [
    str(path.relative_to(checkout))
    for folder in ("cli", "core", "parsers")
    for path in (checkout / folder).rglob("*.*")
    if path.suffix not in (".pyc", ".c", ".h", ".so")
    and not (installed / path.relative_to(checkout)).exists()
]
if missing or installed.is_relative_to(checkout):
    sys.exit(f"not installed properly, see pyproject.toml: {missing}")
