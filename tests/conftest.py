import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import absl.logging  # noqa: F401  # Imported later, it would keep a stream that capsys then closes.
import gin
import pytest
import torch
from absl import flags

from support.missing_extras import (  # noqa: F401
    pytest_make_collect_report,
    pytest_runtest_makereport,
    reason_to_skip,
)
from trainer.run.hardware import limit_threads

# Tests run side by side, and threads that wait for a busy core are slow.
# The tests of threads ask for more.
torch.set_num_threads(1)
limit_threads(1)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Compiled environments are cached for the session, and not in the user's home."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    yield
    gin.clear_config()


@pytest.fixture
def cli(monkeypatch, capsys, caplog, tmp_path):
    """Runs the command line in this process, in an empty folder: (status, stdout, stderr)."""
    import rl_trainer

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        gin.clear_config()
        flags.FLAGS.unparse_flags()
        caplog.clear()
        monkeypatch.setattr(sys, "argv", ["rl_trainer.py", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            rl_trainer.main()
        out, err = capsys.readouterr()
        if reason := reason_to_skip(err):
            pytest.skip(reason)
        return stopped.value.code, out, err + ("" if "warning:" in err else caplog.text)

    known = set(sys.modules)
    yield run
    for name in set(sys.modules) - known:  # modules that a test wrote for itself
        if str(tmp_path) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]
