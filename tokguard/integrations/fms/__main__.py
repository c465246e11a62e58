"""fms-hf-tuning's command line, guarded. `--tokguard`, or that key in its JSON configuration, sets up the guard."""

from __future__ import annotations

import argparse
import sys

import yaml
from tuning import sft_trainer
from tuning.utils.config_utils import get_json_config
from tuning.utils.error_logging import USER_ERROR_EXIT_CODE, write_termination_log

from tokguard.config import configured
from tokguard.integrations.fms.run import guarding


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--tokguard", nargs="?", const="{}")
    own, sys.argv[1:] = parser.parse_known_args()
    try:
        config = configured(yaml.safe_load(own.tokguard) if own.tokguard else get_json_config().get("tokguard"))
    except (ValueError, yaml.YAMLError) as error:
        message = f"tokguard cannot read its settings: {error}"
        print(message, file=sys.stderr)
        write_termination_log(message)
        sys.exit(USER_ERROR_EXIT_CODE)
    with guarding(config):
        sft_trainer.main()


if __name__ == "__main__":
    main()
