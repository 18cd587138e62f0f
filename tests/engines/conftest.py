from toy_engine import serve  # noqa: F401
