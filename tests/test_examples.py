import re

import pytest

from tests.helpers import ROOT, needs_data, python


@needs_data
def test_concrete_reaches_an_rmse_of_five():
    shown = python("examples/concrete.py").stdout
    assert shown.count("split") == 5
    assert float(re.search(r"mean RMSE ([\d.]+)", shown)[1]) <= 5.0


PAGES = [p for p in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if "```python" in p.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_run(page, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert python("-c", code, cwd=tmp_path).stdout
