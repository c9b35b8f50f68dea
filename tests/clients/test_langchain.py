import re

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from tests.support.foreign import run_client
from tests.support.tiny import TEXTS
from tests.support.zoo import ROOT

EXAMPLES = re.findall(r"```python\n(from langchain.*?)```", (ROOT / "docs/clients.md").read_text(), re.DOTALL)
CALLS = """
import asyncio

async def without_blocking():
    return [await embeddings.aembed_query("a dog"), *await embeddings.aembed_documents(given["texts"])]

blocking = [embeddings.embed_query("a dog"), *embeddings.embed_documents(given["texts"])]
answer = [blocking, asyncio.run(without_blocking())]
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["CohereEmbeddings", "OpenAIEmbeddings"])
def test_the_docs_examples_embed_a_query_and_documents_as_sentence_transformers(server, zoo, name):
    (example,) = [each for each in EXAMPLES if name in each]
    program = example.replace("http://127.0.0.1:8000", server.url).replace('"embeddings"', '"embedder"') + CALLS
    reference = SentenceTransformer(str(zoo / "embedder"))
    expected = [reference.encode_query("a dog"), *reference.encode_document(TEXTS)]
    np.testing.assert_allclose(run_client(program, texts=TEXTS), [expected, expected], atol=1e-5)
