import json

import pytest

from hloflow.storage.bundle.reader import Bundle


@pytest.fixture
def carrying(monkeypatch):
    """Has every bundle carry these assets in place of its own. None takes one away."""
    own, given = Bundle.asset, {}

    def asset(bundle, name):
        if name not in given:
            return own(bundle, name)
        text = json.dumps(given[name]) if isinstance(given[name], dict) else given[name]
        return text and text.encode()

    monkeypatch.setattr(Bundle, "asset", asset)
    return given.update
