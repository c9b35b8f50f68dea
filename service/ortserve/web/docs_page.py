"""The /docs page: Swagger UI, with a script that fetches the models' examples once it has the key."""

from urllib.parse import quote

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse
from starlette.routing import Route


def add_docs_page(app: FastAPI) -> None:
    """Replaces the app's stock page."""
    stock = next(route for route in app.routes if isinstance(route, Route) and route.path == "/docs")
    app.routes.remove(stock)

    @app.get(stock.path, include_in_schema=False)
    async def page(request: Request) -> HTMLResponse:
        html = (await stock.endpoint(request)).body.decode()
        script = f'<script type="module" src="{quote(request.scope["root_path"])}/console/docs.js"></script>'
        return HTMLResponse(html.replace("</body>", f"{script}</body>"))
