import gc
import os

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    AXOLOTL_DO_NOT_TRACK="1",
    WANDB_MODE="disabled",
    TOKENIZERS_PARALLELISM="false",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    OMP_NUM_THREADS="1",
    TOKGUARD_DEBUG="1",
)

import pytest
import torch
from hypothesis import settings

pytest_plugins = ["command_line"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A dataloader that the collector finds waits so long for each of its workers, in place of 5 s.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.5


@pytest.fixture(autouse=True)
def _spare_the_collector():
    """Trainers collect garbage, which takes half a second if it has to look through all that is imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
