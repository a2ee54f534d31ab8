"""The console's files, on the management port. They hold no data, so anyone who reaches the port may fetch them.

The files of `static/` are served as they are. Each panel has a module that builds its elements with `dom.js`, since the
page's policy refuses `innerHTML` and inline scripts and styles. After a visible change, run `silvergrace demo` and then
`python -m tests.serving.console.screenshot demo` to make the manual's picture again.
"""

from pathlib import Path

from aiohttp import web

PATHS = ("/", "/console/{file}")

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"  # the browser then refuses to parse text as markup
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def routes() -> list[web.RouteDef]:
    # Read once, so that an upgrade on disk cannot put a newer page in front of this host.
    found = Path(__file__).with_name("static").iterdir()
    files = {file.name: (file.read_bytes(), _TYPES[file.suffix]) for file in found if file.suffix in _TYPES}

    async def send(request: web.Request) -> web.Response:
        if (name := request.match_info.get("file", "index.html")) not in files:
            raise web.HTTPNotFound
        body, kind = files[name]
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)

    return [web.get(path, send) for path in PATHS]
