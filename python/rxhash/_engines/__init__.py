"""Checks that every rank of a running vLLM or SGLang holds a reference's weights. No weights leave it.

In the engine, `plan.py` learns from `tracer.py` which box of which checkpoint tensor its own loader puts where, and
`live.py` digests those places. For a layer that the engine reworks, `seals.py` took those digests beforehand. In
the client, `judge.py` compares them with the same boxes of the reference. A manifest has no boxes, so for one the
ranks add `receipts.py`, which tie each slice to the digest of its whole tensor.
"""
