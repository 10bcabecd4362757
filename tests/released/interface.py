"""Describes what programs can be written against, as one fact a line.

A release keeps every fact of the one before. Run this file to record the present facts, when main
becomes a release.
"""

import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import ema_sidecar as es

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
BUILD = ROOT / "build" / "release"


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("ema_sidecar")


def arguments(name, function):
    required = []
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            yield f"{name}({'*' if one.kind is one.VAR_POSITIONAL else '**'})"
            continue
        if one.kind is not one.POSITIONAL_ONLY:
            yield f"{name}({one.name}=)"
        if one.kind is not one.KEYWORD_ONLY:
            yield f"{name}(#{place} is {one.name})"
        if one.default is one.empty:
            required.append(one.name)
        else:
            yield f"{name}({one.name} defaults to {re.sub(' at 0x.*>', '>', repr(one.default))})"
    yield f"{name} requires ({', '.join(required)})"


def members(name, kind):
    for base in kind.__mro__[1:]:
        if not is_ours(base) or getattr(es, base.__name__, None) is base:
            yield f"{name} is a {base.__name__}"
    ours = [base for base in kind.__mro__ if is_ours(base)]
    for field in {key for base in ours for key in inspect.get_annotations(base)}:
        if not field.startswith("_"):
            yield f"{name}.{field}"
    for key in {key for base in ours for key in vars(base)}:
        member = inspect.getattr_static(kind, key)
        function = getattr(member, "__func__", member)
        if not key.startswith("_") or key == "__init__":
            yield f"{name}.{key}"
            if inspect.isfunction(function):
                yield from arguments(f"{name}.{key}", function)
        elif key.endswith("__") and inspect.isfunction(function):
            yield f"{name}.{key}"


def python_facts():
    found = (module.name for module in pkgutil.walk_packages(es.__path__, "ema_sidecar."))
    for path in ["ema_sidecar", *(path for path in found if "._" not in path)]:
        module = importlib.import_module(path)
        own = [key for key, one in vars(module).items() if getattr(one, "__module__", "") == path]
        for key in getattr(module, "__all__", [key for key in own if not key.startswith("_")]):
            name, thing = f"{path}.{key}", getattr(module, key)
            yield name
            if inspect.isclass(thing):
                yield f"{name} is pickled from {thing.__module__}"
                yield from members(name, thing)
            elif inspect.isfunction(thing):
                yield from arguments(name, thing)


def flag_facts(programs=BUILD / "bin"):
    def flags(program, *command):
        text = output_of(programs / program, *command, "--help")
        for names in re.findall(r"^  (-[-\w,]+)", text, re.MULTILINE):
            yield from (" ".join([program, *command, name]) for name in names.split(","))
        listed = re.search(r"^Subcommands:\n((  .*\n)*)", text, re.MULTILINE)
        for one in re.findall(r"^  (\w+)", listed[1], re.MULTILINE) if listed else ():
            yield from flags(program, one)

    return [*flags("emad"), *flags("emactl")]


def declarations(node, scope=""):
    name = f"{scope}::{node.get('name', '')}".removeprefix("::")
    if node.get("isImplicit"):
        return
    if node["kind"] in ("ClassTemplateDecl", "FunctionTemplateDecl"):
        pattern = next(one for one in node["inner"] if "TemplateParm" not in one["kind"])
        yield from declarations(pattern, scope)
    elif node["kind"] in ("NamespaceDecl", "CXXRecordDecl", "EnumDecl"):
        yield name
        public = node.get("tagUsed") != "class"
        for one in node.get("inner", []):
            if one["kind"] == "AccessSpecDecl":
                public = one["access"] == "public"
            elif public:
                yield from declarations(one, name)
    elif node["kind"].endswith("Decl") and "name" in node:
        kind = node.get("type", {}).get("qualType", "")
        # A variant may gain alternatives at its end.
        if variant := re.fullmatch("std::variant<(.*)>", kind):
            yield from (f"{name}: #{i} is {one}" for i, one in enumerate(variant[1].split(", ")))
        else:
            yield f"{name}: {kind}"


def header_facts(folder):
    """Of the headers in `folder`. ema/torch.h is left to the tests that are built with LibTorch."""
    headers = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.h"))
    yield from headers
    source = "".join(f'#include "{name}"\n' for name in headers if name != "ema/torch.h")
    dump = "-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=ema"
    compiler = "clang++-19", "-std=c++20", "-fsyntax-only", "-xc++", "-I.", "-"
    text = output_of(*compiler, *dump, input=source, cwd=folder)
    for node in json.loads("[" + text.replace("}\n{", "},{") + "]"):
        if (node["kind"], node.get("name")) == ("NamespaceDecl", "ema"):
            yield from declarations(node)


def installed_facts():
    with tempfile.TemporaryDirectory() as prefix:
        output_of("cmake", "--install", BUILD, "--prefix", prefix)
        return list(header_facts(Path(prefix, "include", "ema_sidecar")))


FACTS = {"python": python_facts, "flags": flag_facts, "headers": installed_facts}


def record(part, facts):
    (HERE / f"{part}.txt").write_text("".join(f"{fact}\n" for fact in sorted(set(facts))))


if __name__ == "__main__":
    for part, facts in FACTS.items():
        record(part, facts())
    buf = Path(sys.executable).with_name("buf")
    output_of(buf, "build", ROOT / "proto", "--exclude-source-info", "-o", HERE / "protocol.binpb")
