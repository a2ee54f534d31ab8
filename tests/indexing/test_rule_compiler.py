import subprocess
import sys


def test_a_process_that_compiles_rules_imports_no_torch():
    code = "import sys, silvergrace.indexing.rule_compiler; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
