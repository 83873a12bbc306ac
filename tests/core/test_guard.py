import re
from pathlib import Path

import tb_layerview


def test_no_caller_drops_an_exception_of_any_kind_unseen():
    dropping = re.compile(r"attempt\(\)(?! as | ->)|suppress\([^)]*\b(Base)?Exception\b")
    sources = Path(tb_layerview.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if dropping.search(path.read_text())] == []
