"""Tests of URL encoding."""

import pytest
import requests
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sse_chat import ConfigError
from sse_chat._http.request import _CANONICAL_URL, encode_url


@settings(max_examples=300)
@given(st.from_regex(_CANONICAL_URL, fullmatch=True))
@example("https://127.0.0.1:65536/v1")
@example("https://127.1:443/a%3Ab//c./d?e=f")
@example("http://0x7f.01/")
def test_encode_url_with_canonical_url_matches_requests(url):
    request = requests.PreparedRequest()
    try:
        request.prepare_url(url, None)
    except requests.RequestException:
        with pytest.raises(ConfigError):
            encode_url(url)
    else:
        assert encode_url(url) == request.url
