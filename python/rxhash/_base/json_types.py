"""Names for JSON objects, so that a signature says where a value of unknown type comes from."""

from collections.abc import Mapping
from typing import Any, TypeAlias

#: A JSON object that was parsed or will be written. Whoever reads a value must check its type.
JsonObject: TypeAlias = dict[str, Any]
#: A JSON object that is only read, so that any mapping from the user will do.
JsonMapping: TypeAlias = Mapping[str, Any]
