"""Runs clang-tidy on each source file, unless it has passed with just these contents before."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROGRAM = "clang-tidy-19"
ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "release"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ema-sidecar", "tidy")
FOLDERS = ("benchmarks", "client", "common", "examples", "server", "tests")
# A file that includes LibTorch takes this much.
BYTES_PER_JOB = 3 << 30


def output_of(*command: str) -> str:
    return subprocess.run(command, cwd=BUILD, capture_output=True, text=True, check=True).stdout


def included_by(command: str) -> list[Path]:
    """The source and every header, as the last build recorded them."""
    words = shlex.split(command)
    record = output_of("ninja", "-t", "deps", words[words.index("-o") + 1])
    paths = [BUILD / line.strip() for line in record.splitlines()[1:] if line.strip()]
    if not paths:
        sys.exit("The build is not complete. Run: scripts/setup --test")
    return paths


def stale_files() -> list[tuple[Path, Path]]:
    """Returns each file to check, with the stamp that will say that it passed."""
    settings = output_of(PROGRAM, "--version") + (ROOT / ".clang-tidy").read_text()
    stale = []
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        if not any(source.is_relative_to(ROOT / folder) for folder in FOLDERS):
            continue
        digest = hashlib.sha256((settings + entry["command"].replace(str(ROOT), "")).encode())
        for path in included_by(entry["command"]):
            digest.update(path.read_bytes())
        if not (stamp := CACHE / digest.hexdigest()).exists():
            stale.append((source, stamp))
    return stale


def check(file: tuple[Path, Path]) -> bool:
    source, stamp = file
    command = [PROGRAM, "--quiet", "-p", str(BUILD), str(source)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        CACHE.mkdir(parents=True, exist_ok=True)
        stamp.touch()
    else:
        print(result.stdout or result.stderr, end="", flush=True)
    return result.returncode == 0


def main() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    jobs = max(1, min(len(os.sched_getaffinity(0)), memory // BYTES_PER_JOB))
    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(check, stale_files()))
    print(f"clang-tidy checked {len(results)} files, and found fault with {results.count(False)}")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
