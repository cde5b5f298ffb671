"""tests/test_install.py follows the tutorial's other two routes, with installed copies."""

import pytest

from tests.docs.tutorials.chat_model import Reader


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_two_machines_behind_routers(tmp_path):
    Reader(tmp_path).follow(Reader.through_a_forwarded_port)
