import subprocess
import sys

import pytest

from siamese_ros.cli.main import COMMANDS, build_app


def test_main_help_imports_no_subcommand():
    code = "import atexit, sys; atexit.register(lambda: print('numpy' in sys.modules))\n"
    code += "from siamese_ros.cli.main import main; main()"
    stdout = subprocess.check_output([sys.executable, "-c", code, "--help"], text=True)
    assert all(name in stdout for name in COMMANDS) and stdout.endswith("False\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_build_app_imports_named_subcommand(name, capsys):
    for arguments in ([], [name]):
        build_app(arguments)([name, "--help"], standalone_mode=False)
    stub_help, full_help = capsys.readouterr().out.split("Usage")[1:]
    assert full_help.count("\n") > stub_help.count("\n")
