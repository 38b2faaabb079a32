import json
import os
import subprocess
import sys
from pathlib import Path


def test_every_configuration_compiles_without_spills():
    compilers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.kernels.compile_ahead", capability],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"TRITON_INTERPRET": "0"},
            stdout=subprocess.PIPE,
        )
        for capability in ("80", "90")
    ]
    for compiler in compilers:
        spills = json.loads(compiler.communicate()[0])
        assert len(spills) == 60
        assert {name: size for name, size in spills.items() if size} == {}
