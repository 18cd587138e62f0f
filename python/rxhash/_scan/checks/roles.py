"""What the usual names of tensors say about their roles, where several checks need to know."""

import re

#: The table that turns token ids into vectors.
TOKEN_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|tok_embeddings|word_embeddings|wte|embed_in|shared)\.weight$"
)
#: A table that a formula gives, so that every layer has the same one and all its values are finite.
COMPUTED_TABLE = re.compile(
    r"(inv_freq|(cos|sin)_cached?|freqs_cis|position_ids|relative_position_index|relative_coords_table)$"
)
