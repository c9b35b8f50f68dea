// For /docs, where `ui` is Swagger UI. The OpenAPI document has the models' examples only if it is fetched with a key.

import { keyHeader } from "./server.js";

let usedKey;

ui.getStore().subscribe(async () => {
  const key = ui.authSelectors.authorized()?.getIn(["key", "value"]);
  if (key === usedKey) return;
  usedKey = key;
  const response = await fetch(ui.specSelectors.url(), { headers: keyHeader(key), cache: "no-store" });
  const text = await response.text();
  if (response.ok && key === usedKey) ui.specActions.updateSpec(text);
});
