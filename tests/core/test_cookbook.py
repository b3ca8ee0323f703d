"""The policies of docs/cookbook.md, from that page's own text."""

import re
import subprocess
import sys
import tomllib

from tests.support.server import ROOT

BLOCKS = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/cookbook.md").read_text(), re.DOTALL)


def test_every_policy_passes_its_tests(tmp_path):
    files = [tmp_path / f"{number}.toml" for number in range(len(BLOCKS))]
    for file, block in zip(files, BLOCKS, strict=True):
        file.write_text(block)
    done = subprocess.run([sys.executable, "-m", "console", "test", *files], capture_output=True, text=True)
    *results, total = done.stdout.splitlines()
    assert [line for line in results if not line.startswith("ok") and "has no tests" not in line] == []
    assert done.returncode == 0
    assert total == f"{''.join(BLOCKS).count('expect = ')} policy tests passed."


def test_the_readmes_example_has_the_same_rules():
    recipes = {name: rule for block in BLOCKS for name, rule in tomllib.loads(block).get("rules", {}).items()}
    example = tomllib.loads((ROOT / "docs/examples/coding-agent.toml").read_text())["rules"]
    assert len(example) == 4
    assert example == {name: recipes[name] for name in example}
