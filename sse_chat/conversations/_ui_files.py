"""The static files of the `<sse-chat>` element, and the page that contains the element.

A browser revalidates only `chat.js`. That module loads the other files from a directory whose name is a digest of all
files, so they are cached until an upgrade changes one of them.
"""

import hashlib
import re
from functools import cache
from importlib.resources import files
from pathlib import PurePosixPath
from typing import NamedTuple

_MEDIA_TYPES_BY_SUFFIX = {".js": "text/javascript", ".css": "text/css"}
_ENTRY_MODULE_NAME = "chat.js"
_DIGEST_PATTERN = re.compile("[0-9a-f]{16}")
_PAGE_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'self'; require-trusted-types-for 'script'"
    ),
    "Referrer-Policy": "same-origin",
}


class UiFile(NamedTuple):
    headers: dict[str, str]
    body: bytes


def build_page(endpoint: str) -> UiFile:
    """Return the chat page for the routes at `endpoint`, a trusted URL without a trailing slash."""
    template = files(__package__).joinpath("_ui", "index.html").read_text()
    return UiFile(_PAGE_HEADERS, template.replace("{endpoint}", endpoint).encode())


def find_static_file(directory_name: str, file_name: str) -> UiFile | None:
    """Return the script or style sheet `file_name` in `directory_name`, which is a digest or "", or return None."""
    digest, bodies_by_name = _load_static_files()
    if file_name not in bodies_by_name or (directory_name and not _DIGEST_PATTERN.fullmatch(directory_name)):
        return None
    headers = {
        "Content-Type": f"{_MEDIA_TYPES_BY_SUFFIX[PurePosixPath(file_name).suffix]}; charset=utf-8",
        # During a deploy, a worker process of another release may have supplied the digest.
        "Cache-Control": "private, max-age=31536000, immutable" if directory_name == digest else "no-cache",
        "ETag": f'"{digest}"',
    }
    return UiFile(headers, bodies_by_name[file_name])


@cache
def _load_static_files() -> tuple[str, dict[str, bytes]]:
    """Return the digest of all scripts and style sheets, and their contents by file name."""
    bodies_by_name = {
        path.name: path.read_bytes()
        for path in sorted(files(__package__).joinpath("_ui").iterdir(), key=lambda path: path.name)
        if PurePosixPath(path.name).suffix in _MEDIA_TYPES_BY_SUFFIX
    }
    digest = hashlib.sha256(b"".join(bodies_by_name.values())).hexdigest()[:16]
    entry_module = bodies_by_name.pop(_ENTRY_MODULE_NAME).decode()
    # These imports let a browser request all modules at once, instead of one level of the import graph at a time.
    entry_module += "".join(f'import "./{name}";\n' for name in bodies_by_name if name.endswith(".js"))
    bodies_by_name[_ENTRY_MODULE_NAME] = entry_module.replace('"./', f'"./{digest}/').encode()
    return digest, bodies_by_name
