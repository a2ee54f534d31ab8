"""Ways to save one text, which every reader of files must see through."""

import codecs
import gzip

SAVINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "blank rows": lambda text: "\n{}\n\n  \n{}\n  \n".format(*text.split("\n", 1)).encode(),
    "gzip": lambda text: gzip.compress(text.encode(), mtime=0),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16"), mtime=0),
}
