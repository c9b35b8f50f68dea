"""How model.yaml and the keys file are read."""

from collections import Counter
from typing import Any

import yaml

from ortserve.errors import quoted


class WordLoader(yaml.BaseLoader):
    """Leaves every value a string for pydantic to convert, so that `revision: 0123e45` is not read as a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        counts = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if repeated := [key for key, count in counts.items() if count > 1]:
            raise yaml.YAMLError(f"the key {quoted(repeated[0])} is given twice")
        return super().construct_mapping(node, deep)
