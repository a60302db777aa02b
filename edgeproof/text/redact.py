"""Keep credentials out of text that is stored or shown."""

import os
import re

SECRET_NAME = re.compile(r"TOKEN$|SECRET|PASSWORD|API_KEY|AUTH_STRING")
USER_IN_URL = re.compile(r"(?<=://)[^/\s\"]+@")
IN_TEXT = re.compile(
    r"\bhf_[A-Za-z0-9]{20,}"
    r"|(?:(?<=token=)|(?<=password=)|(?<=signature=)|(?<=credential=))[^&\s'\"\\]+",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    for name, value in os.environ.items():
        # A short value such as "1" or "true" is a switch, and would match ordinary text.
        if len(value) >= 6 and SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return IN_TEXT.sub("***", without_credentials(text))


def without_credentials(url: str) -> str:
    return USER_IN_URL.sub("", url)
