"""Run test_runs.py on each minor release of TRL that we declare, laid over an environment that it works in."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
CURRENT, VERSION_4 = ROOT / ".venv/bin/python", ROOT / ".venvs/fms/bin/python"
OLDEST = (0, 19)


def stack_for(release):
    """The Python, and the packages beside TRL that go on top of its own."""
    if release < (0, 23):
        return VERSION_4, []
    if release < (1, 10):
        return VERSION_4, ["transformers==4.57.*", "tokenizers==0.22.1"]
    return CURRENT, []


def minor_releases():
    listing = subprocess.run(
        [CURRENT, "-m", "pip", "index", "versions", "trl"], capture_output=True, text=True, check=True
    )
    versions = listing.stdout.partition("Available versions:")[2].splitlines()[0].split(",")
    return sorted({release for release in map(parsed, versions) if release >= OLDEST})


def parsed(version):
    return tuple(int(part) for part in version.strip().split(".")[:2])


def installed(python, requirement):
    folder = ROOT / ".venvs/releases" / requirement.replace("==", "-").removesuffix(".*")
    if not (folder / "ready").exists():
        install = ["-m", "pip", "install", "-q", "--no-deps", "--upgrade", "--target", folder, requirement]
        subprocess.run([python, *install], check=True, stderr=subprocess.PIPE)
        (folder / "ready").touch()
    return str(folder)


def prepared(release):
    python, others = stack_for(release)
    return python, [installed(python, requirement) for requirement in ("trl=={}.{}.*".format(*release), *others)]


def passes(release, python, folders):
    command = [
        python,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("test_runs.py"),
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    said = done.stdout + done.stderr if done.returncode else done.stdout.splitlines()[-1]
    print("TRL {}.{}:".format(*release), said, flush=True)
    return done.returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", type=parsed, help="such as 0.21; by default, all")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    runs = [(release, *prepared(release)) for release in options.releases or minor_releases()]
    with ThreadPoolExecutor(options.jobs) as pool:
        sys.exit(0 if all(list(pool.map(lambda run: passes(*run), runs))) else 1)
