"""The console's files."""

from pathlib import Path
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import FileResponse, HTMLResponse

_FOLDER = Path(__file__).with_name("console")
# Named here, since Python would take them from the machine's registry, and browsers refuse a module of another type.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; media-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def console_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    files = {file.name: file for file in _FOLDER.iterdir()}
    html = files["index.html"].read_text("utf-8")

    @router.get("/console/{name}")
    async def file(name: str) -> FileResponse:
        if name not in files:
            raise HTTPException(404)
        return FileResponse(files[name], headers=_HEADERS, media_type=_TYPES[files[name].suffix])

    @router.get("/")
    async def page(request: Request) -> HTMLResponse:
        # So that relative paths also work if the URL is a prefix without the last slash.
        base = f'<base href="{quote(root_path)}/" />' if (root_path := request.scope["root_path"]) else ""
        return HTMLResponse(html.replace("<title>", f"{base}<title>"), headers=_HEADERS)

    return router
