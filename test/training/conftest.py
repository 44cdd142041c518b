import pytest

pytest.importorskip("lightning", reason="requires the train extra: scripts/setup train")
