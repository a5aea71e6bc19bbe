"""Reruns every published benchmark, one at a time, and prints their tables. See docs/benchmarks.md."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The arguments behind each published figure. WORDS, PEER and WORK stand for this command's own.
COMMANDS = (
    "reference --words WORDS",
    "reference_growth",
    "scoring",
    "importing --repeats 7",
    "importing --repeats 7 --format parquet --ids sparse",
    "importing --repeats 7 --format parquet --ids text",
    "importing --repeats 1 --format parquet --rows 30000000 --dimension 8 --ids sparse",
    "importing --repeats 1 --format parquet --rows 90000000 --dimension 2 --ids sparse",
    "importing --repeats 1 --format parquet --rows 8800000 --dimension 4 --ids text --text-bytes 350",
    "load --seconds 4",
    "load --row memory --seconds 6",
    "load --row memory --seconds 60 --rate 20000",
    "adapter --vectors WORDS",
    "adapter --vectors WORDS --part faiss --ef-search 500",
    "backends --vectors WORDS --work WORK",
    "pgvector_client --vectors WORDS --peer-python PEER --connections 2 --in-flight 4 256 1024 --repeats 5",
    "pgvector_client --vectors WORDS --peer-python PEER --connections 2 4 8 --in-flight 256 --repeats 3",
    "tuning --words WORDS",
    "churn --words WORDS",
    "metrics",
    "study",
    "report",
    "commands --all-functions",
)


def main():
    names = list(dict.fromkeys(command.split()[0] for command in COMMANDS))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", action="append", choices=names, help="Default: all.")
    parser.add_argument("--words", type=Path, help="vocab/vectors of spaCy's en_core_web_lg 3.8.0.")
    parser.add_argument("--peer-python", type=Path, help="The Python of an environment with vectordb-bench[pgvector].")
    options = parser.parse_args()
    chosen = [command.split() for command in COMMANDS if command.split()[0] in (options.only or names)]
    files = {"WORDS": ("--words", options.words), "PEER": ("--peer-python", options.peer_python)}
    for name, *arguments in chosen:
        for flag, path in (files[argument] for argument in arguments if argument in files):
            if not (path and path.is_file()):
                parser.error(f"{name} needs a file as {flag}")

    failed = []
    for name, *arguments in chosen:
        print(f"## {' '.join([name, *arguments])}\n", flush=True)
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as work:
            values = {word: path for word, (_, path) in files.items()} | {"WORK": work}
            command = [sys.executable, "-m", f"benchmarks.{name}", *(values.get(word, word) for word in arguments)]
            if subprocess.run(command).returncode:
                failed.append(name)
        print(f"\nThat took {time.monotonic() - started:.0f} s.\n", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
