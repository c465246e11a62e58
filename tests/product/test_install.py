"""The package as it is installed, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kit

pytestmark = [pytest.mark.slow, pytest.mark.current_stack]
FINE_TUNE = """
import sys, tokguard, kit
assert tokguard.__file__.startswith(sys.argv[1]), tokguard.__file__
trainer = tokguard.GuardedSFTTrainer(**kit.sft(kit.tokenizer(), kit.dataset(kit.chat_row)))
trainer.train()
trainer.save_model("tuned")
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def from_a_wheel(source):
    run(sys.executable, "-m", "build", "--outdir", "dist", source)  # The wheel is made from the source archive.
    return next(Path("dist").glob("*.whl"))


def from_git(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "All files"]):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [from_a_wheel, from_git])
def test_the_installed_package_runs_a_guarded_fine_tune(package, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(kit.ROOT / "tokguard", source / "tokguard", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(kit.ROOT / name, source)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package(source))
    for data in (file for file in (source / "tokguard").rglob("*") if file.is_file()):
        assert (site / data.relative_to(source)).exists()

    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [site, kit.ROOT / "tests"]))}
    assert "no problems in all 24 rows" in run(sys.executable, "-c", FINE_TUNE, site, env=environment).stderr
    assert "the seal holds" in run(site / "bin/tokguard", "check", "tuned", env=environment).stdout
