"""Checks that every rank of a running vLLM or SGLang holds a reference's weights. No weights move.

In the engine, `worker.py` learns from `tracer.py` which box of which checkpoint tensor its own loader puts
where, and digests those places. In the client, `check.py` digests the same boxes of the reference.
"""
