"""Runs clang-tidy on each source file that has been rebuilt since it last passed."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "release"
FOLDERS = ("benchmarks", "client", "common", "examples", "server", "tests")
# A file that includes LibTorch takes this much.
BYTES_PER_JOB = 3 << 30


def stale_files() -> list[tuple[Path, Path]]:
    """Returns each file to check, with the stamp that will say that it passed."""
    configured = max(path.stat().st_mtime for path in (ROOT / ".clang-tidy", Path(__file__)))
    stale = []
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        if not any(source.is_relative_to(ROOT / folder) for folder in FOLDERS):
            continue
        words = shlex.split(entry["command"])
        # The build remakes the object whenever the file, a header or a flag has changed.
        compiled = BUILD / words[words.index("-o") + 1]
        stamp = compiled.with_suffix(".tidy")
        changed = max(configured, compiled.stat().st_mtime, source.stat().st_mtime)
        if not stamp.exists() or stamp.stat().st_mtime < changed:
            stale.append((source, stamp))
    return stale


def check(file: tuple[Path, Path]) -> bool:
    source, stamp = file
    command = ["clang-tidy-19", "--quiet", "-p", str(BUILD), str(source)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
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
