import re

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from tests.support.tiny import TEXTS
from tests.support.zoo import ROOT

pytestmark = pytest.mark.slow  # importing it takes seconds


@pytest.mark.anyio
async def test_the_docs_class_embeds_queries_and_documents_as_sentence_transformers(server, zoo):
    code = re.search(r"## LangChain\n\n```python\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.DOTALL)[1]
    names = {"__name__": "example"}
    exec(code.replace("http://127.0.0.1:8000", server.url).replace('"embeddings"', '"embedder"'), names)
    embeddings, reference = names["embeddings"], SentenceTransformer(str(zoo / "embedder"))
    for vectors in (embeddings.embed_documents(TEXTS), await embeddings.aembed_documents(TEXTS)):
        np.testing.assert_allclose(vectors, reference.encode_document(TEXTS), atol=1e-5)
    for vector in (embeddings.embed_query("a dog"), await embeddings.aembed_query("a dog")):
        np.testing.assert_allclose(vector, reference.encode_query("a dog"), atol=1e-5)
