import pytest

pytest.importorskip("flwr", reason="needs the flower extra")
