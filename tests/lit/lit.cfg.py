# ruff: noqa: F821 (lit provides `config`)
import atexit
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import lit.formats

here = Path(__file__).parent
scratch = tempfile.mkdtemp(prefix="shark_tk-lit-")
atexit.register(shutil.rmtree, scratch, ignore_errors=True)

config.name = "shark_tk"
config.test_format = lit.formats.ShTest()
config.suffixes = [".py"]
config.excludes = ["lit.cfg.py", "stages.py"]
config.test_source_root = str(here)
config.test_exec_root = scratch
config.environment["PYTHONPATH"] = os.pathsep.join([str(here), str(here.parents[1])])
config.environment["PYTHONDONTWRITEBYTECODE"] = "1"
config.environment["SHARK_TK_CACHE_DIR"] = scratch

python = shlex.quote(sys.executable)
config.substitutions += [("%python", python), ("FileCheck", f"{python} -m filecheck")]
