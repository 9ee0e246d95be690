"""Take home folders, and with them users' names, out of text from any machine."""

import contextlib
import getpass
import os
import re
from functools import cache
from pathlib import Path

from tracegraph.core.semantics.names import ELLIPSIS

# JSON and `repr` double a backslash.
_SLASH = r"[/\\]++"
# A path stands among other text, so a folder's name is taken to end at a space or punctuation.
_LETTER = rf"""[^\s/\\"'`()<>\[\]{{}}|,;:={ELLIPSIS}]"""
_FOLDER = rf"{_LETTER}++"
_WORD_START = rf"(?<!{_LETTER})(?<![/\\])"
# A path starts at a slash or a drive, leads up from the working folder, or follows an option such
# as -I or an escaped line break.
_ROOT = rf"(?:{_WORD_START}(?:(?:\.\.?{_SLASH})++|(?:[A-Za-z]:|-[A-Z])?{_SLASH})|(?<=\\[nt])/)"
# Folders that hold one folder for each user.
_HOMES = (
    r"(?i:(?:[a-z]+[-_])?(?:homes?|homedirs|users)(?:[-_]?[0-9]+)?"
    r"|user(?=/\w/)|Documents and Settings)"
)
# A large site spreads its users out, as in /global/homes/a/alice or /home1/01234/alice.
_SHARD = rf"(?:(?:{_FOLDER}{_SLASH})?(?P<initial>\w){_SLASH}(?=(?P=initial))|[0-9]+{_SLASH})"
_FILE_SUFFIX = r"\.(?:py|c|cc|cpp|cu|h|so|jsonl?|csv|gz|tgz|zip|tar|pickle|sqlite|db|pb)\b"
# As in C:\Users\Ann Lee\, /home/o'brien or /home/ann.lee. A file is no user.
_USER = (
    rf"(?!{_LETTER}*{_FILE_SUFFIX}){_FOLDER}(?:'\w{_LETTER}*+)?"
    rf"(?:(?: [^\W\d]{_LETTER}*+){{1,2}}(?=[/\\{ELLIPSIS}]))?"
)
_NAME_END = r"(?![\w-]|\.\w)"
# Where a path has several homes the last counts, since one may be mounted inside another.
_ANY_HOME = re.compile(
    "|".join(
        (
            rf"(?:{_ROOT}|{_WORD_START}~{_SLASH})(?:{_FOLDER}{_SLASH})*{_HOMES}{_SLASH}{_SHARD}?{_USER}",
            rf"{_ROOT}(?:(?:u|scratch){_SLASH}{_USER}|(?:var/)?root{_NAME_END})",
            # An archive or a profiler may have dropped the beginning of the path.
            rf"{_WORD_START}(?:(?:{_FOLDER}{_SLASH})*(?:home|Users)/{_USER}|~\w{_LETTER}*+)(?=/)",
        )
    )
)
# The folders that tools make for each user among the temporary files.
_USER_CACHE = re.compile(
    rf"(?<=[/\\])(torchinductor|pytest-of)[-_]{_USER}"
    rf"|\b(torchinductor|pytest-of)[-_]{_FOLDER}(?=[/\\])"
)
# `shorten` may have cut a path inside a home, where nothing shows any more that it is one.
# So a cut path loses its folders.
_CUT_FOLDER = rf"(?:{_LETTER}*+[ '](?=\w)){{0,2}}{_LETTER}*+"
_CUT_START = re.compile(rf"{_WORD_START}{ELLIPSIS}(?:{_CUT_FOLDER}{_SLASH})++")
_CUT_END = re.compile(rf"{_ROOT}(?:{_FOLDER}{_SLASH})*+{_CUT_FOLDER}{ELLIPSIS}")


@cache
def _own_home(home: str) -> re.Pattern[str]:
    """The running user's home, which need follow no convention, and folders such as /fsx/LOGIN."""
    homes, named_after_user = [home], []
    with contextlib.suppress(KeyError, OSError):  # a container may run as a user without a name
        login = getpass.getuser()
        homes.append(os.path.expanduser(f"~{login}"))
        named_after_user.append(rf"(?:{_FOLDER}{_SLASH}){{1,2}}{re.escape(login)}")
    paths = {Path(h) for each in homes if os.path.isabs(each) for h in (each, Path(each).resolve())}
    deepest_first = sorted((path.parts[1:] for path in paths if path.name), key=len, reverse=True)
    patterns = [_SLASH.join(map(re.escape, folders)) for folders in deepest_first]
    any_of_them = "|".join([*patterns, *named_after_user]) or "(?!)"
    return re.compile(rf"{_ROOT}(?:{any_of_them}){_NAME_END}")


def without_homes(text: str) -> str:
    """`text` with "~" for each home folder: /home/alice/train.py becomes ~/train.py."""
    if "/" not in text and "\\" not in text:
        return text
    text = _ANY_HOME.sub("~", _own_home(os.path.expanduser("~")).sub("~", text))
    text = _USER_CACHE.sub(r"\1\2", text)
    if ELLIPSIS in text:
        text = _CUT_END.sub(f"/{ELLIPSIS}", _CUT_START.sub(f"{ELLIPSIS}/", text))
    return text
