"""The console's files."""

from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse, HTMLResponse

_FOLDER = Path(__file__).with_name("console")
# Named here, since Python would take them from the machine's registry, and browsers refuse a module of another type.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; media-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def console_routes(root_path: str) -> APIRouter:
    router, files = APIRouter(include_in_schema=False), {file.name: file for file in _FOLDER.iterdir()}
    html = files["index.html"].read_text("utf-8")
    if root_path:  # so that relative paths also work if the URL is a proxy's prefix without the last slash
        html = html.replace("<title>", f'<base href="{root_path}/" /><title>')

    @router.get("/console/{name}")
    async def file(name: str) -> FileResponse:
        if name not in files:
            raise HTTPException(404)
        return FileResponse(files[name], headers=_HEADERS, media_type=_TYPES[files[name].suffix])

    @router.get("/")
    async def page() -> HTMLResponse:
        return HTMLResponse(html, headers=_HEADERS)

    return router
