"""Makes a wheel self-contained: bundles the libraries of a conda prefix, with their licences.

auditwheel does the like, but never bundles libstdc++, and conda-forge's libraries need a newer one
than old systems have. Each copy gets a name of its own, so it never stands in for the system's, and
so does each C++ symbol.
"""

import argparse
import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TOOLS = f"{os.uname().machine}-conda-linux-gnu-"
# These come from the system.
EXTERNAL = re.compile(r"(ld-linux-[\w-]+|lib(c|m|dl|rt|pthread))\.so")
# The newest libgcc_s that manylinux_2_28 promises.
NEWEST_GCC = "7.0.0"
# Their code is compiled into ours.
CONDA_HEADERS = ("cli11", "nlohmann_json", "tomlplusplus")
PIP_HEADERS = ("nanobind",)


def output_of(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def needs_newer(file: Path, library: str, newest: str) -> str | None:
    """Returns a version of `library`'s symbols that `file` asks for, if one is after `newest`."""

    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")]

    headers = output_of(f"{TOOLS}objdump", "--private-headers", file)
    references = headers.partition("Version References")[2]
    versions = re.findall(rf" {library}_([0-9.]+)$", references, re.MULTILINE)
    return next((version for version in versions if numbers(version) > numbers(newest)), None)


def is_external(needed: str, file: Path) -> bool:
    # Highway wants float16 conversions that an old libgcc_s lacks. Its copy comes later in the
    # search order than the system's, so a process still has one unwinder.
    if needed.startswith("libgcc_s."):
        return not needs_newer(file, "GCC", NEWEST_GCC)
    return bool(EXTERNAL.match(needed))


def bundle(root: Path, prefix: Path) -> tuple[list[Path], list[Path]]:
    """Returns each ELF file that is then in the wheel, and the libraries that were copied."""
    folder = root / "ema_sidecar.libs"
    folder.mkdir()
    files = [p for p in root.rglob("*") if p.is_file() and p.read_bytes().startswith(b"\x7fELF")]
    copies: dict[Path, Path] = {}
    for file in files:  # The list grows.
        for needed in output_of("patchelf", "--print-needed", file).split():
            if is_external(needed, file):
                continue
            source = (prefix / "lib" / needed).resolve()
            if not source.is_file():
                sys.exit(f"{file.name} needs {needed}, which is not in {prefix / 'lib'}")
            if source not in copies:
                digest = hashlib.sha256(source.read_bytes()).hexdigest()[:8]
                copy = copies[source] = folder / needed.replace(".so", f"-{digest}.so", 1)
                output_of(f"{TOOLS}strip", "--strip-unneeded", "-o", copy, source)
                output_of("patchelf", "--set-soname", copy.name, copy)
                files.append(copy)
            output_of("patchelf", "--replace-needed", needed, copies[source].name, file)
        kept = output_of("patchelf", "--print-rpath", file).strip().split(":")
        paths = [f"$ORIGIN/{os.path.relpath(folder, file.parent)}"]
        paths += [path for path in kept if file.name == "emad" and path.startswith("$ORIGIN")]
        output_of("patchelf", "--set-rpath", ":".join(paths), file)
    return files, list(copies)


def rename_cxx_symbols(files: list[Path], names: Path) -> None:
    """Keeps our C++ apart from that of torch and grpcio, which use the system's libstdc++.

    The loader would mix the two runtimes: through their locales' tables, and through any template
    that both sides instantiate, such as `std::call_once`. Either crashes.
    """
    symbols: set[str] = set()
    for file in files:
        options = "--dynamic", "--defined-only", "--without-symbol-versions", "--just-symbols"
        starts = ("_Z", "__") if file.name.startswith("libstdc++") else ("_Z",)
        defined = output_of(f"{TOOLS}nm", *options, file).split()
        symbols.update(symbol for symbol in defined if symbol.startswith(starts))
    names.write_text("".join(f"{symbol} {symbol}.ema\n" for symbol in sorted(symbols)))
    for file in files:
        output_of("patchelf", "--rename-dynamic-symbols", names, file)


def add_licences(folder: Path, prefix: Path, libraries: list[Path]) -> None:
    lines = ["This wheel holds code from these packages. Their licences are in this folder.", ""]
    for record in sorted((prefix / "conda-meta").glob("*.json")):
        package = json.loads(record.read_text())
        name, files = package["name"], [prefix / file for file in package["files"]]
        if name not in CONDA_HEADERS and not set(files) & set(libraries):
            continue
        texts = [*Path(package["extracted_package_dir"], "info", "licenses").rglob("*")]
        texts += [file for file in files if file.is_relative_to(prefix / "share" / "licenses")]
        copy_texts(texts, folder / name)
        lines.append(f"{name} {package['version']} (conda-forge): {package['license']}")
    for name in PIP_HEADERS:
        wheel = importlib.metadata.distribution(name)
        licences = [file for file in wheel.files or () if file.name == "LICENSE"]
        copy_texts([Path(file.locate()) for file in licences], folder / name)
        lines.append(f"{name} {wheel.version} (PyPI)")
    (folder / "README").write_text("\n".join(lines) + "\n")


def copy_texts(texts: list[Path], folder: Path) -> None:
    texts = [text for text in texts if text.is_file()]
    if not texts:
        sys.exit(f"found no licence text for {folder.name}")
    folder.mkdir(parents=True)
    for text in texts:
        with (folder / text.name).open("ab") as copy, text.open("rb") as source:
            shutil.copyfileobj(source, copy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--prefix", type=Path, required=True, help="what it was built against")
    parser.add_argument("--glibc", required=True, help="the oldest to run on, such as 2.28")
    parser.add_argument("--output", type=Path, required=True, help="a folder")
    arguments = parser.parse_args()
    prefix = arguments.prefix.resolve()

    tool = [sys.executable, "-m", "wheel"]
    with tempfile.TemporaryDirectory() as scratch:
        output_of(*tool, "unpack", "--dest", scratch, arguments.wheel)
        [root] = Path(scratch).iterdir()
        [metadata] = root.glob("*.dist-info")
        files, libraries = bundle(root, prefix)
        rename_cxx_symbols(files, Path(scratch, "names"))
        for file in files:
            if version := needs_newer(file, "GLIBC", arguments.glibc):
                sys.exit(f"{file.name} needs glibc {version}, which is after {arguments.glibc}")
        add_licences(metadata / "licenses" / "bundled", prefix, libraries)
        platform = f"-manylinux_{arguments.glibc.replace('.', '_')}_"
        description = metadata / "WHEEL"
        description.write_text(description.read_text().replace("-linux_", platform))
        arguments.output.mkdir(parents=True, exist_ok=True)
        print(output_of(*tool, "pack", "--dest-dir", arguments.output, root), end="")


if __name__ == "__main__":
    main()
