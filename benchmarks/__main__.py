"""Run all speed and memory benchmarks: python -m benchmarks [DIRECTORY], which stores the sweep's training run."""

import subprocess
import sys
from pathlib import Path

run_directory = Path(sys.argv[1] if sys.argv[1:] else ".venv-bench/unet-run")
COMMANDS = [
    *(
        [name]
        for name in (
            "interfaces",
            "scale",
            "search",
            "whole_audit",
            "copy_cost",
            "belief",
            "checkpoint",
            "scan",
            "mitigate",
        )
    ),
    ["scan", "sd"],
    ["mitigate", "sd"],
    ["unet_run", run_directory],
    ["sweep", run_directory],
]

for name, *arguments in COMMANDS:
    print("\n#", name, *arguments, flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=True)
