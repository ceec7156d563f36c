"""Settings for downloads from the Hugging Face Hub."""

import re

_MAX_TIMEOUT_SECONDS = 2**31 // 1000  # the hub's HTTP client passes it to epoll, in milliseconds as a C int


def limit_hub_timeout() -> None:
    """Cap `HF_HUB_ETAG_TIMEOUT` at 24 days: a larger value, meant as no timeout, overflows on connecting."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)


def is_hub_id(text: str) -> bool:
    """Test whether `text` has the form owner/name."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text))
